use std::{
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::clock::Clock;

/// What all the servers of one store share.
pub(crate) struct Options {
    pub(super) prefix: String,
    pub(super) timeout: Duration,
    pub(super) queue_capacity: usize,
    pub(super) clock: Clock,
    pub(super) eviction_warning: Once,
    sharded: AtomicBool,
}

impl Options {
    pub(crate) fn new(prefix: &str, timeout: Duration, queue_capacity: usize, clock: Clock) -> Self {
        let (eviction_warning, sharded) = (Once::new(), AtomicBool::new(false));
        Self { prefix: prefix.to_owned(), timeout, queue_capacity, clock, eviction_warning, sharded }
    }

    /// Whether different keys may be on different shards, and so cannot share a script.
    pub(super) fn is_sharded(&self) -> bool {
        self.sharded.load(Relaxed)
    }

    pub(super) fn set_sharded(&self) {
        self.sharded.store(true, Relaxed);
    }
}
