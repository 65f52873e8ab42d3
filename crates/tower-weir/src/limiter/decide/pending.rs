//! One charge's progress through a decision.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    limiter::{
        lease::Lease,
        outcome::{DecidedBy, Usage},
        slots::Slot,
    },
    model::{Charge, StoreError},
    observe::Outcome,
    store::Answer,
};

/// The indices of charges that one store decides together, atomically.
pub(super) type Group = SmallVec<[usize; 4]>;

pub(crate) struct Pending {
    pub(crate) charge: Charge,
    pub(crate) state: State,
    /// Why the charge went to its failure policy, if it did.
    pub(crate) error: Option<StoreError>,
    /// The slots that it has asked for or holds.
    pub(crate) slot: Option<Box<Slot>>,
}

pub(crate) enum State {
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
pub(crate) enum Turn {
    Memory,
    /// A leaky bucket in memory takes nothing back. So if Redis has a say too, the bucket is only
    /// tested first, and is charged last.
    MemoryTest,
    MemoryLast,
    Redis,
    /// Redis refused to take it in one script with the request's other charges.
    RedisAlone,
}

/// Where a charge was paid, and so where its settlement goes.
#[derive(Clone)]
pub(crate) enum Account {
    Memory,
    Redis,
    Lease(Arc<Lease>),
}

impl Account {
    pub(crate) fn decided_by(&self) -> DecidedBy {
        match self {
            Self::Memory => DecidedBy::Local,
            Self::Redis => DecidedBy::Redis,
            Self::Lease(_) => DecidedBy::Lease,
        }
    }
}

impl Pending {
    pub(crate) fn new(charge: Charge, state: State) -> Self {
        Self { charge, state, error: None, slot: None }
    }

    pub(super) fn takes_slots(&self) -> bool {
        self.charge.quota().is_concurrent() && self.charge.cost > 0
    }

    pub(crate) fn turn(&self) -> Option<Turn> {
        match self.state {
            State::Waiting(turn) => Some(turn),
            _ => None,
        }
    }

    /// Whether this charge alone is reason to deny the request.
    pub(crate) fn denies(&self) -> bool {
        match &self.state {
            State::Read(reading, _) => !reading.fits(),
            State::FailedClosed => true,
            State::Waiting(_) | State::Paid(..) | State::Unlimited | State::FailedOpen => false,
        }
    }

    pub(crate) fn outcome(&self) -> Outcome {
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
    pub(crate) fn reading(&self) -> Reading {
        match &self.state {
            State::Read(reading, _) | State::Paid(reading, _) => *reading,
            _ => Reading::default(),
        }
    }

    /// How the key stands, if a store has said.
    pub(super) fn into_usage(self) -> Option<Usage> {
        let (reading, decided_by) = match self.state {
            State::Read(reading, decided_by) => (reading, decided_by),
            State::Paid(reading, account) => (reading, account.decided_by()),
            State::Waiting(_) | State::Unlimited | State::FailedOpen | State::FailedClosed => return None,
        };
        Some(Usage { charge: self.charge, reading, decided_by })
    }
}

pub(crate) fn charges<'a>(
    pending: &'a [Pending],
    group: &'a [usize],
) -> impl Iterator<Item = &'a Charge> + Clone {
    group.iter().map(|&index| &pending[index].charge)
}

/// Takes in a store's answer to the charges of `group`.
pub(crate) fn record(pending: &mut [Pending], group: &[usize], answer: &Answer, account: &Account) {
    for (&index, &reading) in group.iter().zip(&answer.readings) {
        pending[index].slot = pending[index].slot.take().and_then(|slot| slot.answered(answer.admitted));
        pending[index].state = match answer.admitted {
            true => State::Paid(reading, account.clone()),
            false => State::Read(reading, account.decided_by()),
        };
    }
}
