//! One charge's progress through a decision.

use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        outcome::{DecidedBy, Usage},
        slots::Slot,
    },
    model::{Charge, StoreError},
    observe::Outcome,
    store::Answer,
};

/// The indices of charges that one store decides together, atomically.
pub(super) type Group = SmallVec<[usize; 4]>;

pub(super) struct Pending {
    pub(super) charge: Charge,
    pub(super) state: State,
    /// Why the charge went to its failure policy, if it did.
    pub(super) error: Option<StoreError>,
    /// Whether Redis may have charged it without answering.
    pub(super) is_in_doubt: bool,
    /// The slots that it has asked for or holds.
    pub(super) slot: Option<Box<Slot>>,
}

pub(super) enum State {
    Waiting(Turn),
    /// Its store has answered, and has not charged it.
    Read(Reading, DecidedBy),
    Paid(Reading, Account),
    Unlimited,
    FailedOpen,
    FailedClosed,
}

/// What a charge is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Memory,
    /// A leaky bucket in memory takes nothing back. So if Redis has a say too, the bucket is only
    /// tested first, and is charged last.
    MemoryTest,
    MemoryLast,
    Redis,
    /// Redis refused to take it in one script with the request's other charges.
    RedisAlone,
}

impl Pending {
    pub(super) fn new(charge: Charge, state: State) -> Self {
        Self { charge, state, error: None, is_in_doubt: false, slot: None }
    }

    pub(super) fn takes_slots(&self) -> bool {
        self.charge.quota().is_concurrent() && self.charge.cost > 0
    }

    pub(super) fn turn(&self) -> Option<Turn> {
        match self.state {
            State::Waiting(turn) => Some(turn),
            _ => None,
        }
    }

    /// Whether this charge alone is reason to deny the request.
    pub(super) fn denies(&self) -> bool {
        match &self.state {
            State::Read(reading, _) => !reading.fits(),
            State::FailedClosed => true,
            State::Waiting(_) | State::Paid(..) | State::Unlimited | State::FailedOpen => false,
        }
    }

    pub(super) fn outcome(&self) -> Outcome {
        let by_policy = self.error.is_some();
        match self.state {
            State::Paid(..) if by_policy => Outcome::AllowedLocally,
            State::Paid(..) => Outcome::Allowed,
            State::Read(..) if self.denies() && by_policy => Outcome::DeniedLocally,
            State::Read(..) if self.denies() => Outcome::Denied,
            State::Read(..) | State::Waiting(_) | State::Unlimited => Outcome::NotCharged,
            State::FailedOpen => Outcome::FailedOpen,
            State::FailedClosed => Outcome::FailedClosed,
        }
    }

    /// What its store said, or zeros.
    pub(super) fn reading(&self) -> Reading {
        match &self.state {
            State::Read(reading, _) | State::Paid(reading, _) => *reading,
            _ => Reading::default(),
        }
    }

    /// How the key stands, if a store has said.
    pub(super) fn into_usage(self) -> Option<Usage> {
        let (reading, decided_by) = match self.state {
            State::Read(reading, decided_by) => (reading, decided_by),
            State::Paid(reading, account) => (reading, DecidedBy::of(&account)),
            State::Waiting(_) | State::Unlimited | State::FailedOpen | State::FailedClosed => return None,
        };
        Some(Usage { charge: self.charge, reading, decided_by })
    }
}

pub(super) fn charges<'a>(
    pending: &'a [Pending],
    group: &'a [usize],
) -> impl Iterator<Item = &'a Charge> + Clone {
    group.iter().map(|&index| &pending[index].charge)
}

/// Takes in a store's answer to the charges of `group`.
pub(super) fn record(pending: &mut [Pending], group: &[usize], answer: &Answer, account: &Account) {
    for (&index, &reading) in group.iter().zip(&answer.readings) {
        pending[index].state = match answer.admitted {
            true => State::Paid(reading, account.clone()),
            false => State::Read(reading, DecidedBy::of(account)),
        };
    }
}
