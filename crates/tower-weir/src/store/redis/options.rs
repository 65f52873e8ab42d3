use std::{
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::model::Clock;

/// What all the servers of one store share.
pub(crate) struct Options {
    pub(super) prefix: String,
    pub(super) timeout: Duration,
    pub(super) queue_capacity: usize,
    pub(super) clock: Clock,
    pub(super) setup_warning: Once,
    /// The runtime that a driver last started on.
    pub(super) runtime: Mutex<Option<Handle>>,
    sharded: AtomicBool,
}

impl Options {
    pub(crate) fn new(prefix: &str, timeout: Duration, queue_capacity: usize, clock: Clock) -> Self {
        Self {
            prefix: prefix.to_owned(),
            timeout,
            queue_capacity,
            clock,
            setup_warning: Once::new(),
            runtime: Mutex::new(None),
            sharded: AtomicBool::new(false),
        }
    }

    /// Whether different keys may be on different shards, and so cannot share a script.
    pub(super) fn is_sharded(&self) -> bool {
        self.sharded.load(Relaxed)
    }

    pub(super) fn set_sharded(&self) {
        self.sharded.store(true, Relaxed);
    }
}
