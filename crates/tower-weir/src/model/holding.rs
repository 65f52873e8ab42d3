//! What one instance holds of a key's slots, and how it tells Redis.
//!
//! Redis keeps a holding for each instance. An instance never sends a difference, because a lost reply would leave
//! the count wrong for good. It sends its totals with every call, so any later call corrects an earlier error.

/// Redis stores these numbers in six bytes.
const STORED: u64 = (1 << 48) - 1;

/// The totals of one instance for one counter.
#[derive(Debug)]
pub(crate) struct SlotHolding {
    pub(crate) id: u64,
    held: u64,
    /// Acquires that are under way. Redis may or may not have granted them yet.
    asked: u64,
    released: u64,
}

/// A [`SlotHolding`] at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    pub(crate) holding: u64,
    /// Calls can overtake each other, so Redis ignores a statement that is older than the last one.
    pub(crate) sequence: u64,
    /// All that was ever released, less what was given out without Redis. Redis applies the change since the last
    /// statement, which is exact even while other acquires are under way.
    pub(crate) released: u64,
    /// Redis then clamps the holding between `min_held` and `max_held`, which corrects it after a lost reply or a restart of
    /// Redis.
    pub(crate) min_held: u64,
    pub(crate) max_held: u64,
    /// Other holdings count unless they had expired by this time of Redis's clock, even if it is later now.
    pub(crate) horizon: u64,
    /// For a request that waits, the instance's id. If it is refused, the instance gets a place in the key's line.
    pub(crate) claimant: Option<u64>,
}

impl Statement {
    /// The sequence number of a holding's last statement. After it, Redis grants that holding nothing.
    pub(crate) const CLOSING: u64 = STORED;
}

impl SlotHolding {
    /// `released` must be no less than in any earlier holding that had this `id`.
    pub(crate) fn new(id: u64, released: u64) -> Self {
        Self { id, held: 0, asked: 0, released }
    }

    pub(crate) fn statement(&self, sequence: u64) -> Statement {
        Statement {
            holding: self.id & STORED,
            sequence,
            released: self.released & STORED,
            min_held: self.held,
            max_held: self.held + self.asked,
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
