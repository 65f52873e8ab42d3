//! The three kinds of quota.

use super::{algorithm::Algorithm, cycle::Cycle, extras::Extras};

/// Code that treats the kinds differently matches on this, so that the compiler finds a forgotten case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// So many units in a period of a fixed length. The algorithm is never `Concurrent`.
    Rate(Algorithm),
    /// A window that follows a calendar or a subscription, and keeps a history for invoices.
    BillingPeriod { cycle: Cycle, extras: Extras },
    /// Requests in flight.
    Slots,
}
