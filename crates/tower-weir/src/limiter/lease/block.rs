use parking_lot::Mutex;

use crate::algorithm::Reading;

/// Units that Redis granted in one charge.
pub(in crate::limiter) struct Block {
    /// `None` once the rest has gone back to Redis.
    left: Mutex<Option<u64>>,
    pub(super) reading: Reading,
    pub(super) starts: u64,
    pub(super) ends: u64,
}

impl Block {
    pub(super) fn new(units: u64, reading: Reading, starts: u64, ends: u64) -> Self {
        Self { left: Mutex::new(Some(units)), reading, starts, ends }
    }

    pub(super) fn is_open(&self, now: u64) -> bool {
        (self.starts..self.ends).contains(&now) && self.left.lock().is_some()
    }

    pub(super) fn left(&self) -> u64 {
        self.left.lock().unwrap_or(0)
    }

    pub(super) fn take(&self, units: u64) -> bool {
        self.change(|left| left.checked_sub(units))
    }

    /// Takes back spent units, unless the block has closed.
    pub(in crate::limiter) fn put_back(&self, units: u64) -> bool {
        self.change(|left| Some(left + units))
    }

    /// Ends the block, and gives the units that were not spent.
    pub(super) fn close(&self) -> u64 {
        self.left.lock().take().unwrap_or(0)
    }

    fn change(&self, to: impl FnOnce(u64) -> Option<u64>) -> bool {
        let mut left = self.left.lock();
        left.and_then(to).map(|new| *left = Some(new)).is_some()
    }
}
