//! One lease: the units that Redis granted in one charge.

use parking_lot::Mutex;

use crate::algorithm::Reading;

pub(crate) struct Lease {
    /// `None` once the lease has ended.
    left: Mutex<Option<u64>>,
    /// The counter as Redis reported it after granting the lease.
    pub(super) reading: Reading,
    pub(super) starts: u64,
    pub(super) ends: u64,
}

impl Lease {
    pub(super) fn new(units: u64, reading: Reading, starts: u64, ends: u64) -> Self {
        Self { left: Mutex::new(Some(units)), reading, starts, ends }
    }

    pub(super) fn is_open(&self, now: u64) -> bool {
        (self.starts..self.ends).contains(&now) && self.left.lock().is_some()
    }

    pub(super) fn left(&self) -> u64 {
        self.left.lock().unwrap_or(0)
    }

    /// Spends `units` if the lease has so many.
    pub(super) fn take(&self, units: u64) -> bool {
        match &mut *self.left.lock() {
            Some(left) if *left >= units => {
                *left -= units;
                true
            }
            _ => false,
        }
    }

    /// Takes back spent units, unless the lease has ended.
    pub(crate) fn put_back(&self, units: u64) -> bool {
        let Some(left) = &mut *self.left.lock() else { return false };
        *left += units;
        true
    }

    /// Ends the lease, and gives the units that were not spent.
    pub(super) fn close(&self) -> u64 {
        self.left.lock().take().unwrap_or(0)
    }
}
