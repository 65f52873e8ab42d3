//! Faults that Weir is known to have.
//!
//! The schedules that reach one are left out of a normal run, and the checker makes no allowance for any. Each has a seed that
//! must fail once its schedules are let in. To fix a fault, delete it here, and then wherever the compiler finds its name.

use clap::ValueEnum;

use crate::checker::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KnownFault {
    /// Usage from an outage is given up when the call that brings it to Redis gets no answer.
    LostCatchUp,
    /// A settlement or a refund is given up when its call gets no answer.
    LostSettlement,
    /// A request is served and never billed when its call does not reach Redis.
    LostCharge,
    /// When a charge times out and runs all the same, its refund is dropped.
    DroppedRefund,
    /// Usage never reaches Redis when a lookup fails for a key whose plan the instance does not know.
    UnknownPlan,
    /// A Redis with `appendonly` that comes back with old data is not reported.
    SilentRollback,
    /// A Redis without `appendonly` that restarts with all its data is reported as having lost some.
    FalseAlarm,
    /// After Redis has lost data, a block that was lifted is put back, or a later one is taken for lifted.
    RevivedBlock,
    /// A refund that overlaps other charges leaves credits spent while the limit has room.
    MisplacedRefund,
    /// Usage from an outage takes credits by the plan that it was admitted under, and not by the newest one.
    StalePlan,
    /// The history of a daily plan expires over a weekend.
    ExpiredHistory,
    /// A reset leaves the unused part of a lease on the invoice.
    InvoicedLease,
    /// A reset frees slots that are still in use.
    ResetSlots,
}

impl KnownFault {
    /// A seed that fails when this fault's schedules are let in, and the rule that it breaks.
    pub fn example(self) -> (u64, Rule) {
        match self {
            Self::LostCatchUp => (13, Rule::Invoice),
            Self::LostSettlement => (9, Rule::Invoice),
            Self::LostCharge => (1, Rule::Invoice),
            Self::DroppedRefund => (16, Rule::Invoice),
            Self::UnknownPlan => (33, Rule::Invoice),
            Self::SilentRollback => (36, Rule::Alarms),
            Self::FalseAlarm => (11, Rule::Alarms),
            Self::RevivedBlock => (99, Rule::Blocks),
            Self::MisplacedRefund => (37, Rule::Invoice),
            Self::StalePlan => (103, Rule::Invoice),
            Self::ExpiredHistory => (0, Rule::Invoice),
            Self::InvoicedLease => (837, Rule::Invoice),
            Self::ResetSlots => (497, Rule::Slots),
        }
    }
}
