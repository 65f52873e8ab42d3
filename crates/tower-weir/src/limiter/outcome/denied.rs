use std::{error::Error, fmt, sync::Arc, time::Duration};

use smallvec::SmallVec;

use super::usage::Usage;
use crate::{
    algorithm::Reading,
    limiter::{account::Account, resolved::ResolvedCharge},
    model::StoreError,
};

/// A refusal: the request is over a quota, or the store failed and the policy is closed.
///
/// It converts into an axum response and a `tonic::Status`, so a handler can return it with `?`. An
/// enclosing [`RateLimitLayer`](crate::RateLimitLayer) renders an axum handler's as it does its own. For a
/// response of your own, return `(denied.status(), denied, body)` in axum, or call [`add_to`](Self::add_to).
#[derive(Clone, Debug)]
pub struct Denied {
    reason: Arc<Reason>,
    is_in_doubt: bool,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is on the heap already")]
enum Reason {
    OverQuota(SmallVec<[Usage; 1]>),
    Unavailable(StoreError),
}

impl Denied {
    #[inline(always)]
    pub(crate) fn over_quota(usages: SmallVec<[Usage; 1]>) -> Self {
        Self { reason: Arc::new(Reason::OverQuota(usages)), is_in_doubt: false }
    }

    /// For a request that has one charge. It is built in place, as an admission is.
    #[inline(always)]
    pub(crate) fn by_one(charge: ResolvedCharge, reading: Reading, account: &Account) -> Self {
        Self::over_quota([Usage::new(charge, reading, account)].into())
    }

    pub(crate) fn unavailable(error: StoreError) -> Self {
        Self { reason: Arc::new(Reason::Unavailable(error)), is_in_doubt: false }
    }

    pub(crate) fn in_doubt(self, is_in_doubt: bool) -> Self {
        Self { is_in_doubt, ..self }
    }

    /// Whether a call went to Redis and got no answer, so that Redis may have charged the request all the same. A billing
    /// period then gets the units back.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// The shortest wait after which the same request is admitted, if nothing else arrives. `None`
    /// if it can never fit, and one second if the store is unavailable.
    pub fn retry_after(&self) -> Option<Duration> {
        self.longest().map_or(Some(Duration::from_secs(1)), Usage::retry_after)
    }

    /// The limits that had no room. Empty if the store is unavailable.
    pub fn violated(&self) -> impl Iterator<Item = &Usage> + Clone {
        self.usages().filter(|usage| usage.is_violated())
    }

    /// Every limit that was asked, whether it had room or not.
    pub fn usages(&self) -> impl Iterator<Item = &Usage> + Clone {
        match &*self.reason {
            Reason::OverQuota(usages) => usages.iter(),
            Reason::Unavailable(_) => [].iter(),
        }
    }

    /// Why the store is unavailable. `None` if the request is over a quota.
    pub fn store_error(&self) -> Option<&StoreError> {
        match &*self.reason {
            Reason::OverQuota(_) => None,
            Reason::Unavailable(error) => Some(error),
        }
    }

    /// The violated limit with the longest wait.
    pub(crate) fn longest(&self) -> Option<&Usage> {
        self.violated().max_by_key(|usage| usage.reading.retry)
    }
}

/// Safe to show to the client: the store's error is left to [`Error::source`].
impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(usage) = self.longest() else { return f.write_str("the rate limiter is unavailable") };
        let name = usage.limit().name();
        match usage.retry_after() {
            Some(wait) if usage.is_over_share() => {
                write!(f, "your share of rate limit {name:?} is used up; retry in {wait:?}")
            }
            Some(wait) => write!(f, "rate limit {name:?} exceeded; retry in {wait:?}"),
            None => write!(f, "the request can never fit rate limit {name:?}"),
        }
    }
}

impl Error for Denied {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.store_error().map(|error| error as _)
    }
}
