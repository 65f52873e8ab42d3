//! What one instance holds of a key's slots, and how it tells Redis.
//!
//! Redis keeps a share for each instance. An instance never sends a difference, which a lost reply would
//! leave wrong for good. With every call it states its totals, so any later call mends what went before.

/// Redis stores these numbers in six bytes.
const STORED: u64 = (1 << 48) - 1;

/// The totals of one instance for one counter.
#[derive(Debug, Default)]
pub(crate) struct Share {
    held: u64,
    /// Acquires that are under way. Redis may or may not have granted them yet.
    asked: u64,
    released: u64,
}

/// A [`Share`] at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    pub(crate) instance: u64,
    /// Calls can overtake each other, so Redis ignores a statement that is older than the last one.
    pub(crate) sequence: u64,
    /// All that was ever released. Redis takes off what it has not seen yet, which is exact even while other
    /// acquires are under way.
    pub(crate) released: u64,
    /// The share is then brought within these two, which mends a lost reply or a Redis that has restarted.
    pub(crate) least: u64,
    pub(crate) most: u64,
}

impl Share {
    pub(crate) fn statement(&self, instance: u64, sequence: u64) -> Statement {
        let [instance, sequence, released] =
            [instance, sequence, self.released].map(|number| number & STORED);
        Statement { instance, sequence, released, least: self.held, most: self.held + self.asked }
    }

    pub(crate) fn ask(&mut self, slots: u64) {
        self.asked += slots;
    }

    /// Ends an acquire. One whose answer never came was not `granted`.
    pub(crate) fn answer(&mut self, slots: u64, granted: bool) {
        self.asked -= slots;
        self.held += if granted { slots } else { 0 };
    }

    pub(crate) fn release(&mut self, slots: u64) {
        self.held -= slots;
        self.released = self.released.wrapping_add(slots);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held == 0 && self.asked == 0
    }
}
