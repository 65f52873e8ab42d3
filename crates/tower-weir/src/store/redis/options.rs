use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{
    driver::{Lanes, LostCalls},
    markers::Markers,
};
use crate::{model::Clock, store::Listener};

/// What all the servers of one store share.
pub(crate) struct Options {
    pub(super) prefix: String,
    pub(super) timeout: Duration,
    pub(super) queue_capacity: usize,
    pub(super) clock: Clock,
    pub(super) listener: Arc<dyn Listener>,
    pub(super) lanes: Arc<Lanes>,
    pub(super) lost_calls: Arc<LostCalls>,
    pub(super) markers: Markers,
    /// The runtime that a driver last started on, and how many have started.
    runtime: Mutex<Option<Handle>>,
    driver_starts: AtomicU64,
    sharded: AtomicBool,
    is_cluster: AtomicBool,
    evicts: AtomicBool,
}

impl Options {
    pub(crate) fn new(
        prefix: &str,
        timeout: Duration,
        queue_capacity: usize,
        clock: Clock,
        listener: Arc<dyn Listener>,
    ) -> Self {
        Self {
            prefix: prefix.to_owned(),
            timeout,
            queue_capacity,
            clock,
            listener,
            lanes: Arc::new(Lanes::new()),
            lost_calls: Arc::default(),
            markers: Markers::default(),
            is_cluster: AtomicBool::new(false),
            driver_starts: AtomicU64::new(0),
            evicts: AtomicBool::new(false),
            runtime: Mutex::new(None),
            sharded: AtomicBool::new(false),
        }
    }

    /// Whether different keys may be on different shards, and so cannot share a script.
    pub(super) fn is_sharded(&self) -> bool {
        self.sharded.load(Relaxed)
    }

    /// Whether it has shards that it does not name, as a proxy has.
    pub(super) fn hides_shards(&self) -> bool {
        self.is_sharded() && !self.is_cluster.load(Relaxed)
    }

    #[cfg(feature = "cluster")]
    pub(super) fn set_cluster(&self) {
        self.is_cluster.store(true, Relaxed);
        self.set_sharded();
    }

    /// Notes that a server may evict our keys, and says whether that is news.
    pub(super) fn set_evicts(&self) -> bool {
        !self.evicts.swap(true, Relaxed)
    }

    pub(super) fn driver_has_started(&self) {
        *self.runtime.lock() = Handle::try_current().ok();
        self.driver_starts.fetch_add(1, Relaxed);
    }

    pub(super) fn driver_starts(&self) -> u64 {
        self.driver_starts.load(Relaxed)
    }

    pub(super) fn runtime(&self) -> Option<Handle> {
        self.runtime.lock().clone()
    }

    pub(super) fn set_sharded(&self) {
        self.sharded.store(true, Relaxed);
    }
}
