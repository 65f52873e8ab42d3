use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::model::Clock;

/// When the last entry of a table ends. While the table has none, finding that out costs a request one load.
#[derive(Default)]
pub(super) struct Horizon(AtomicU64);

impl Horizon {
    /// `until` is by the steady clock.
    pub(super) fn extend(&self, until: u64) {
        self.0.fetch_max(until, Relaxed);
    }

    #[inline]
    pub(super) fn is_ahead(&self, clock: &Clock) -> bool {
        let until = self.0.load(Relaxed);
        // Clearing it spares later calls the clock. That fails if an entry has just been added.
        until > 0
            && (clock.steady_ms() < until || self.0.compare_exchange(until, 0, Relaxed, Relaxed).is_err())
    }
}
