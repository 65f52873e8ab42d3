//! One limit's progress through a decision.

use std::sync::{Arc, atomic::AtomicBool};

use smallvec::SmallVec;

use super::{
    lease::Lease,
    usage::{DecidedBy, Usage},
};
use crate::{algorithm::Reading, charge::Charge, error::StoreError, observe::Outcome, store::Answer};

/// The places of lines that one store decides together, atomically.
pub(super) type Group = SmallVec<[usize; 4]>;

pub(super) struct Line {
    pub(super) usage: Usage,
    pub(super) stage: Stage,
    /// Why the line went to its failure policy.
    pub(super) error: Option<StoreError>,
    pub(super) settled: AtomicBool,
}

pub(super) enum Stage {
    Waiting,
    /// Has an error, and awaits its policy.
    Failed,
    /// Has a reading, and was not charged.
    Read,
    Paid(Account),
    FailedOpen,
    FailedClosed,
}

/// Where a charge went, and so where its refund goes.
#[derive(Clone)]
pub(super) enum Account {
    Memory,
    Redis,
    Lease(Arc<Lease>),
}

impl Line {
    pub(super) fn new(charge: Charge) -> Self {
        let usage = Usage { charge, reading: Reading::default(), decided_by: DecidedBy::FailurePolicy };
        Self { usage, stage: Stage::Waiting, error: None, settled: AtomicBool::new(false) }
    }

    pub(super) fn charge(&self) -> &Charge {
        &self.usage.charge
    }

    pub(super) fn record(&mut self, reading: Reading, account: Account, paid: bool) {
        self.usage.reading = reading;
        self.usage.decided_by = match account {
            Account::Memory => DecidedBy::Local,
            Account::Redis => DecidedBy::Redis,
            Account::Lease(_) => DecidedBy::Lease,
        };
        self.stage = if paid { Stage::Paid(account) } else { Stage::Read };
    }

    pub(super) fn fail(&mut self, error: StoreError) {
        (self.stage, self.error) = (Stage::Failed, Some(error));
    }

    pub(super) fn has_reading(&self) -> bool {
        matches!(self.stage, Stage::Read | Stage::Paid(_))
    }

    /// Whether this line alone is reason to deny the request.
    pub(super) fn refuses(&self) -> bool {
        matches!(self.stage, Stage::FailedClosed) || self.usage.is_violated()
    }

    pub(super) fn outcome(&self) -> Outcome {
        match (&self.stage, self.refuses(), self.error.is_some()) {
            (Stage::Paid(_), _, false) => Outcome::Allowed,
            (Stage::Paid(_), _, true) => Outcome::AllowedLocally,
            (Stage::Read, true, false) => Outcome::Denied,
            (Stage::Read, true, true) => Outcome::DeniedLocally,
            (Stage::FailedOpen, ..) => Outcome::FailedOpen,
            (Stage::FailedClosed, ..) => Outcome::FailedClosed,
            _ => Outcome::NotCharged,
        }
    }
}

pub(super) fn charges<'a>(lines: &'a [Line], group: &'a [usize]) -> impl Iterator<Item = &'a Charge> + Clone {
    group.iter().map(|&place| lines[place].charge())
}

pub(super) fn record(lines: &mut [Line], group: &[usize], answer: &Answer, account: &Account) {
    for (&place, &reading) in group.iter().zip(&answer.readings) {
        lines[place].record(reading, account.clone(), answer.admitted);
    }
}

pub(super) fn refused(lines: &[Line]) -> bool {
    lines.iter().any(Line::refuses)
}
