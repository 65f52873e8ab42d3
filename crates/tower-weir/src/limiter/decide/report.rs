//! Tells the metrics and the log what became of a charge.

use crate::{
    algorithm::Reading,
    model::Charge,
    observe::{Outcome, metrics},
};

/// Why a request's charges are decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Enforce,
    /// The result is only logged and measured, and no request waits for it.
    Shadow,
    /// A waiter asks whether it is its turn, so being over the quota is no denial.
    Try,
    /// The same, for a call that goes out.
    TryOutgoing,
}

impl Purpose {
    pub(super) fn is_a_try(self) -> bool {
        matches!(self, Self::Try | Self::TryOutgoing)
    }
}

pub(crate) fn report(charge: &Charge, reading: &Reading, outcome: Outcome, purpose: Purpose) {
    let (is_shadow, denies) = (purpose == Purpose::Shadow, outcome.denies());
    metrics::decision(&charge.limit, is_shadow, outcome);
    let (limit, key, outcome) = (&charge.limit, &charge.key, outcome.label());
    let tenant = || charge.tenant.as_ref().map(|tenant| tracing::field::display(&tenant.key));
    if !denies {
        tracing::trace!(limit = limit.name(), %key, tenant = tenant(), outcome, remaining = reading.remaining, "limit checked");
    } else if is_shadow {
        tracing::info!(limit = limit.name(), %key, tenant = tenant(), outcome, "a shadow limit would have denied the request");
    } else {
        tracing::debug!(limit = limit.name(), %key, tenant = tenant(), outcome, retry_after = ?reading.retry_after(), "request denied");
    }
}
