//! What a store can be asked, and how it answers.

use smallvec::SmallVec;

use crate::algorithm::Reading;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Admit if every charge fits, and otherwise take nothing.
    Charge,
    Peek,
    /// Take the cost whether or not it fits.
    Force,
    /// Return the cost to where an admission with this mark put it.
    Refund {
        mark: u64,
    },
    /// Deny the key for as many milliseconds as the cost, unless it is blocked for longer.
    Block,
    /// Take in the charge's statement of slots, and renew them.
    Restate,
    Reset,
}

#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) admitted: bool,
    /// One for each charge, except after a reset.
    pub(crate) readings: SmallVec<[Reading; 1]>,
}

impl Answer {
    /// The reading of an operation on one counter.
    pub(crate) fn first(&self) -> Reading {
        debug_assert!(!self.readings.is_empty(), "only a reset has no reading");
        self.readings.first().copied().unwrap_or_default()
    }
}
