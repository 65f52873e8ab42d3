//! What one instance holds of a key's slots, and how it tells Redis.
//!
//! Redis keeps a share for each instance. An instance never sends a difference, which a lost reply would
//! leave wrong for good. With every call it states its totals, so any later call mends what went before.

/// Redis stores these numbers in six bytes.
const STORED: u64 = (1 << 48) - 1;

/// The totals of one instance for one counter.
#[derive(Debug)]
pub(crate) struct Share {
    pub(crate) id: u64,
    held: u64,
    /// Acquires that are under way. Redis may or may not have granted them yet.
    asked: u64,
    released: u64,
}

/// A [`Share`] at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    pub(crate) share: u64,
    /// Calls can overtake each other, so Redis ignores a statement that is older than the last one.
    pub(crate) sequence: u64,
    /// All that was ever released, less what was given out without Redis. Redis applies the change since the last
    /// statement, which is exact even while other acquires are under way.
    pub(crate) released: u64,
    /// The share is then brought within these two, which mends a lost reply or a Redis that has restarted.
    pub(crate) least: u64,
    pub(crate) most: u64,
    /// Other shares count unless they had expired by this time of Redis's clock, even if it is later now.
    pub(crate) horizon: u64,
    /// For a request that waits, the instance's id. If it is refused, the instance gets a place in the key's line.
    pub(crate) claimant: Option<u64>,
}

impl Statement {
    /// The sequence number of a share's last statement. After it, Redis grants that share nothing.
    pub(crate) const CLOSING: u64 = STORED;
}

impl Share {
    /// `released` must be no less than in any earlier share that had this `id`.
    pub(crate) fn new(id: u64, released: u64) -> Self {
        Self { id, held: 0, asked: 0, released }
    }

    pub(crate) fn statement(&self, sequence: u64) -> Statement {
        Statement {
            share: self.id & STORED,
            sequence,
            released: self.released & STORED,
            least: self.held,
            most: self.held + self.asked,
            horizon: STORED,
            claimant: None,
        }
    }

    pub(crate) fn ask(&mut self, slots: u64) {
        self.asked += slots;
    }

    /// Ends an acquire. One whose answer never came was not `granted`.
    pub(crate) fn answer(&mut self, slots: u64, granted: bool) {
        self.asked -= slots;
        self.held += if granted { slots } else { 0 };
    }

    /// Holds slots that Redis has not granted.
    pub(crate) fn give(&mut self, slots: u64) {
        self.held += slots;
        self.released = self.released.wrapping_sub(slots);
    }

    pub(crate) fn release(&mut self, slots: u64) {
        self.held -= slots;
        self.released = self.released.wrapping_add(slots);
    }

    pub(crate) fn held(&self) -> u64 {
        self.held
    }

    /// Whether a statement would say exactly what is held.
    pub(crate) fn is_certain(&self) -> bool {
        self.asked == 0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held == 0 && self.asked == 0
    }
}
