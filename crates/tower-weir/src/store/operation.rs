//! What a store can be asked, and how it answers.

use std::time::Duration;

use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    model::{Charge, Made, Window},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Admit if every charge fits, and otherwise take nothing.
    Charge,
    /// The same, but take nothing even if every charge fits.
    Deny,
    Peek,
    /// Take the cost whether or not it fits.
    Force,
    /// Return the cost to where an admission with this mark put it.
    Refund {
        mark: u64,
    },
    /// Take or return what a long window saw during an outage. A fixed window that has ended takes nothing.
    CatchUp {
        /// Identifies the entry in the backlog.
        serial: u64,
        is_refund: bool,
    },
    /// Deny the key for as many milliseconds as the cost, unless it is blocked for longer.
    Block,
    Unblock,
    /// Take in the charge's statement of slots, and renew them.
    Restate,
    /// Delete the counter.
    Reset,
    /// Reset a billing period's usage and lift its block, but keep its history and its spent credits.
    Restart,
    /// Read what a billing period has spent in this window, as the reading's `used`.
    Spent(Window),
}

impl Operation {
    /// When the units that this does to `charge` were used, unless that is now.
    pub(crate) fn made(self, charge: &Charge) -> Option<Made> {
        match (self, &charge.made) {
            (Self::Force | Self::Refund { .. } | Self::CatchUp { .. }, Some(made)) => Some(**made),
            (Self::Refund { mark }, None) if mark != Reading::LATEST => Some(Made::at(mark)),
            _ => None,
        }
    }
}

/// Is told of Redis's answers in the order in which Redis gave them, including those that came too late for their
/// caller. When equal requests were sent as one, it is told of the last.
pub(crate) trait Listener: Send + Sync {
    /// Redis gave the answer at some moment of the `round_trip` that has just ended.
    fn on_answer(&self, operation: Operation, charges: &[Charge], answer: &Answer, round_trip: Duration);
}

#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) admitted: bool,
    /// One for each charge, except after a reset.
    pub(crate) readings: SmallVec<[Reading; 1]>,
}

impl Answer {
    pub(crate) fn aged(&self, age: u64) -> Self {
        Self {
            admitted: self.admitted,
            readings: self.readings.iter().map(|reading| reading.aged(age)).collect(),
        }
    }

    /// The reading of an operation on one counter.
    pub(crate) fn first(&self) -> Reading {
        debug_assert!(!self.readings.is_empty(), "only a reset has no reading");
        self.readings.first().copied().unwrap_or_default()
    }
}
