//! The receipts that calls on billing periods leave in Redis, as a request with an idempotency key does.
//!
//! A receipt's name has this instance's id and a lane number. A lane is used again only when the result of its last call
//! is known, so one server needs about as many receipts as there are calls in flight.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::Mutex;

use crate::model::{Key, identity, random};

/// A receipt expires after an hour, but a call can leave an expiry as it is if that was set in the last five minutes.
pub(crate) const RECEIPT_LIFETIME: Duration = Duration::from_secs(55 * 60);

pub(crate) struct Lanes {
    instance: u64,
    last_number: AtomicU64,
    busy: Mutex<HashSet<(Key, u32)>>,
}

/// Its lane is free again when this is dropped.
pub(super) struct Receipt {
    /// This rises with every call, so a late copy of an earlier call cannot run.
    pub(super) number: u64,
    pub(super) name: String,
    /// The key whose hash tag the name has.
    pub(super) tag: Key,
    /// How often Redis had been seen to lose data when the call was sent.
    pub(super) losses: u64,
    lane: u32,
    lanes: Arc<Lanes>,
}

impl Lanes {
    pub(crate) fn new() -> Self {
        Self { instance: random::unique_id(), last_number: AtomicU64::new(0), busy: Mutex::default() }
    }

    /// Takes the lowest free lane on the shard of the key `tag`.
    pub(super) fn receipt(self: &Arc<Self>, prefix: &str, tag: Key, losses: u64) -> Receipt {
        let mut busy = self.busy.lock();
        let mut lane = 0;
        while !busy.insert((tag.clone(), lane)) {
            lane += 1;
        }
        drop(busy);
        let name =
            identity::redis_key_beside(prefix, &tag, &format!("receipt={:016x}={lane}", self.instance));
        let number = self.last_number.fetch_add(1, Relaxed) + 1;
        Receipt { number, name, tag, losses, lane, lanes: self.clone() }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.lanes.busy.lock().remove(&(self.tag.clone(), self.lane));
    }
}
