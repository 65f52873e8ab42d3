//! Faults that Weir is known to have.
//!
//! The schedules that reach one are left out of a normal run, and the checker makes no allowance for any. Each has a seed that
//! must fail once its schedules are let in. To fix a fault, delete it here, and then wherever the compiler finds its name.

use clap::ValueEnum;

use crate::checker::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KnownFault {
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
            Self::MisplacedRefund => (37, Rule::Invoice),
            Self::StalePlan => (103, Rule::Invoice),
            Self::ExpiredHistory => (0, Rule::Invoice),
            Self::InvoicedLease => (837, Rule::Invoice),
            Self::ResetSlots => (497, Rule::Slots),
        }
    }
}
