//! What a store can be asked, and how it answers.

use smallvec::SmallVec;

use crate::{
    algorithm::{Reading, Records},
    model::{Charge, Key, Made, Statement, Window},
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
    /// Return the cost to where an admission with this refund tag put it.
    Refund {
        tag: u64,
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
    /// Read a billing period's records, for a report on this window.
    Report(Window),
    /// Put back what a billing period lacks of the cost, which is a count from before Redis lost data.
    Restore,
}

impl Operation {
    pub(crate) fn is_refund(self) -> bool {
        matches!(self, Self::Refund { .. })
    }

    /// Whether this corrects a reservation, and so may lift a block that began while that was open.
    pub(crate) fn is_settlement(self) -> bool {
        matches!(self, Self::Refund { tag } if tag != Reading::LATEST)
    }

    pub(crate) fn lifts_blocks(self) -> bool {
        matches!(self, Self::Unblock | Self::Reset | Self::Restart)
    }

    /// Whether this needs the record of the key's block. Whoever lifts a block may not know that its limit has `block_for`.
    #[inline]
    pub(crate) fn uses_block_record(self, charge: &Charge) -> bool {
        charge.limit.records_blocks() || self.lifts_blocks()
    }

    /// When the units that this does to `charge` were used, unless that is now.
    pub(crate) fn made(self, charge: &Charge) -> Option<Made> {
        match (self, &charge.made) {
            (Self::Force | Self::Refund { .. } | Self::Restore, Some(made)) => Some(**made),
            (Self::Refund { tag }, None) if tag != Reading::LATEST => Some(Made::at(tag)),
            _ => None,
        }
    }
}

/// One charge as it is sent to Redis.
#[derive(Clone)]
pub(crate) struct Part {
    pub(crate) charge: Charge,
    pub(crate) detail: Detail,
}

/// The parts of one request, which Redis runs all or none.
pub(crate) type Parts = SmallVec<[Part; 1]>;

/// What a call carries besides its charge.
#[derive(Clone)]
pub(crate) enum Detail {
    None,
    Slots(Box<SlotStatements>),
    /// The call makes the adjustment that has this number in the backlog.
    Adjustment {
        serial: u64,
    },
    Restoration(Restoration),
}

/// What an instance knows of the loss that it restores a count after.
#[derive(Clone, Copy)]
pub(crate) struct Restoration {
    pub(crate) credits_spent: u64,
    /// How long ago Redis was last seen to have all its data.
    pub(crate) whole_ms_ago: u32,
    /// Whether the count is from before then. A later one may be from after the loss.
    pub(crate) is_from_before: bool,
    pub(crate) is_eviction: bool,
}

/// What this instance holds of a counter's slots and, for a fair charge, of its tenant's.
#[derive(Clone, Copy)]
pub(crate) struct SlotStatements {
    pub(crate) own: Statement,
    pub(crate) tenant: Option<Statement>,
}

impl Part {
    /// A charge that carries a statement of its counter's slots.
    pub(crate) fn stating(charge: Charge, statement: Statement) -> Self {
        Self { charge, detail: Detail::Slots(Box::new(SlotStatements { own: statement, tenant: None })) }
    }

    pub(crate) fn statements(&self) -> Option<&SlotStatements> {
        match &self.detail {
            Detail::Slots(statements) => Some(statements),
            Detail::None | Detail::Adjustment { .. } | Detail::Restoration(_) => None,
        }
    }
}

impl From<Charge> for Part {
    #[inline]
    fn from(charge: Charge) -> Self {
        Self { charge, detail: Detail::None }
    }
}

/// Is told of Redis's answers in the order in which Redis gave them, including those that came too late for their
/// caller. When equal requests were sent as one, it is told of the last.
pub(crate) trait Listener: Send + Sync {
    fn on_answer(&self, operation: Operation, parts: &[Part], answer: &Answer, time: AnswerTime);

    /// Is told of an answer that was read from its receipt. Later answers may have come first.
    fn on_resolved(&self, operation: Operation, parts: &[Part], answer: &Answer, time: AnswerTime);

    /// The `cause` says what happened, and names the fix.
    fn on_loss(&self, loss: &Loss<'_>, cause: &str);

    /// How many losses it has been told of.
    fn losses(&self) -> u64;
}

/// Redis has lost data.
pub(crate) struct Loss<'a> {
    /// Whether it has only evicted keys.
    pub(crate) is_eviction: bool,
    /// When it was last seen to have all its data, by this instance's steady clock.
    pub(crate) whole_at: u64,
    /// Whether a key is on the server that has lost data.
    pub(crate) may_affect: &'a dyn Fn(&Key) -> bool,
}

/// The span of this instance's steady clock within which Redis gave an answer.
#[derive(Clone, Copy)]
pub(crate) struct AnswerTime {
    pub(crate) earliest: u64,
    pub(crate) latest: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) admitted: bool,
    /// One for each charge, except after a reset.
    pub(crate) readings: SmallVec<[Reading; 1]>,
    /// Only a report has these.
    pub(crate) records: Option<Box<Records>>,
}

impl Answer {
    /// The reading of an operation on one counter.
    pub(crate) fn first(&self) -> Reading {
        debug_assert!(!self.readings.is_empty(), "only a reset has no reading");
        self.readings.first().copied().unwrap_or_default()
    }
}
