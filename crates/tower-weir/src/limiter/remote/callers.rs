//! Counts the instances that make calls under one limit, so that they can divide its rate while Redis is unavailable.
//!
//! Each holds one slot of a counter that is there for this alone, and renews it for as long as it makes such calls.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{
    model::{Charge, Key, Limit, Quota, SlotHolding, random},
    store::{
        Operation, Part,
        redis::{Caller, RedisStore},
    },
};

/// An instance counts for this long after its last call, and then until its slot expires.
const ACTIVE_FOR: Duration = Duration::from_secs(60);
/// A count is kept this long for an instance that has paused, in case its next call meets an outage.
const KEPT_FOR: Duration = Duration::from_secs(86_400);
const MAX_LIMITS: usize = 1024;
/// After an outage all slots have expired, and they come back one by one. So the count is only lowered after this
/// many lower readings.
const LOWER_COUNTS_TO_FALL: u32 = 20;

pub(crate) struct Callers {
    instance: u64,
    sequence: AtomicU64,
    by_limit: Mutex<BTreeMap<String, Count>>,
    /// Is notified when the other instances do not know yet that this one makes calls under a limit.
    pub(crate) has_new_limit: Notify,
}

struct Count {
    instances: u64,
    lower_counts: u32,
    last_call: Instant,
}

impl Callers {
    pub(super) fn new() -> Self {
        Self {
            instance: random::unique_id(),
            sequence: AtomicU64::new(1),
            by_limit: Mutex::default(),
            has_new_limit: Notify::new(),
        }
    }

    pub(crate) fn note_call(&self, limit: &Limit) {
        let now = Instant::now();
        let mut by_limit = self.by_limit.lock();
        if let Some(count) = by_limit.get_mut(limit.name()) {
            if now - count.last_call >= ACTIVE_FOR {
                self.has_new_limit.notify_one();
            }
            count.last_call = now;
            return;
        }
        if by_limit.len() >= MAX_LIMITS {
            let oldest = by_limit.values().map(|count| count.last_call).min();
            by_limit.retain(|_, count| Some(count.last_call) != oldest);
        }
        by_limit.insert(limit.name().to_owned(), Count { instances: 1, lower_counts: 0, last_call: now });
        self.has_new_limit.notify_one();
    }

    pub(crate) fn count(&self, limit: &Limit) -> u64 {
        self.by_limit.lock().get(limit.name()).map_or(1, |count| count.instances)
    }

    /// Renews this instance's slot for each limit, and reads how many instances hold one.
    pub(crate) async fn renew(&self, store: &RedisStore) {
        let names: Vec<String> = {
            let mut by_limit = self.by_limit.lock();
            by_limit.retain(|_, count| count.last_call.elapsed() < KEPT_FOR);
            by_limit
                .iter()
                .filter(|(_, count)| count.last_call.elapsed() < ACTIVE_FOR)
                .map(|(name, _)| name.clone())
                .collect()
        };
        join_all(names.iter().map(|name| self.renew_one(store, name))).await;
    }

    async fn renew_one(&self, store: &RedisStore, name: &str) {
        let mut holding = SlotHolding::new(self.instance, 0);
        holding.give(1);
        let charge = Charge::of(
            Limit::new(format!("weir-callers/{name}"), Quota::concurrent(u32::MAX)),
            Key::global(),
        );
        let part = Part::stating(charge, holding.statement(self.sequence.fetch_add(1, Relaxed)));
        let Ok(answer) =
            store.run(Operation::Restate, [part].into(), store.deadline(), Caller::Background).await
        else {
            return;
        };
        if let Some(count) = self.by_limit.lock().get_mut(name) {
            let instances = answer.first().used.max(1);
            count.lower_counts += 1;
            if instances >= count.instances || count.lower_counts > LOWER_COUNTS_TO_FALL {
                (count.instances, count.lower_counts) = (instances, 0);
            }
        }
    }
}
