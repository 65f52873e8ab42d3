use std::time::Duration;

use crate::model::{Charge, MAX_UNITS};

/// A counter as one request saw it, after the decision. Times are milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) remaining: u64,
    /// This includes debt. Except for a billing period or a tenant, it need only be set when nothing remains.
    pub(crate) used: u64,
    pub(crate) reset: u64,
    /// 0 if the cost fits, and [`Reading::NEVER`] if it never can.
    pub(crate) retry: u64,
    pub(crate) blocked: u64,
    pub(crate) delay: u64,
    /// Tells a refund where an admission's units went. For a billing period, it is the store's time.
    pub(crate) refund_tag: u64,
    /// All the credits that the key has spent, and how many of them this admission took.
    pub(crate) credits_spent: u64,
    pub(crate) credits_taken: u64,
    /// The pool has room for the cost, and the tenant's share of it has not.
    pub(crate) is_over_share: bool,
}

impl Reading {
    pub(crate) const NEVER: u64 = u64::MAX;

    /// The refund tag that means whatever was charged last.
    pub(crate) const LATEST: u64 = 1 << 53;

    /// The same reading for a key that is blocked for at least `ms`.
    pub(crate) fn blocked_for(self, ms: u64) -> Self {
        let blocked = self.blocked.max(ms);
        Self { remaining: 0, blocked, reset: self.reset.max(blocked), retry: self.retry.max(blocked), ..self }
    }

    pub(crate) fn fits(&self) -> bool {
        self.retry == 0
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        (self.retry != Self::NEVER).then(|| Duration::from_millis(self.retry))
    }

    /// The units that count against the key of this `charge`.
    pub(crate) fn used_by(&self, charge: &Charge) -> u64 {
        let burst = charge.quota().burst();
        // The two stores count a debt alike only up to where it saturates.
        let used = self.used.min(MAX_UNITS);
        if charge.quota().is_billing_period() || charge.tenant.is_some() {
            used
        } else if self.remaining > 0 {
            burst.saturating_sub(self.remaining)
        } else if self.blocked > 0 {
            used
        } else {
            used.max(burst)
        }
    }

    /// The same reading, with `used` units of `burst` taken.
    pub(crate) fn with_used(self, used: u64, burst: u64) -> Self {
        Self { used, remaining: if self.blocked > 0 { 0 } else { burst.saturating_sub(used) }, ..self }
    }

    /// The same reading `age` later, if nothing has changed.
    pub(crate) fn aged(self, age: u64) -> Self {
        let less = |wait: u64| if wait == Self::NEVER { wait } else { wait.saturating_sub(age) };
        Self { reset: less(self.reset), retry: less(self.retry), blocked: less(self.blocked), ..self }
    }
}
