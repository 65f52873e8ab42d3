use std::time::Duration;

use crate::{
    algorithm::{Balance, Reading},
    limiter::{account::Account, resolved::ResolvedCharge},
    model::{Algorithm, Clock, Key, Kind, Limit},
};

/// What made a decision, from the most exact to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DecidedBy {
    /// Redis, or its answer to the same request within the last 100 ms.
    Redis,
    /// Units that this instance had [leased](Limit::leased) from Redis.
    Lease,
    /// This instance's memory: the memory store, a per-instance limit, or the local failure policy.
    Local,
    /// The open failure policy. Nothing was counted.
    FailurePolicy,
}

/// The usage of one key under one limit, after a decision.
#[derive(Clone, Debug)]
pub struct Usage {
    pub(crate) charge: ResolvedCharge,
    pub(crate) reading: Reading,
    pub(crate) decided_by: DecidedBy,
}

impl Usage {
    #[inline(always)]
    pub(crate) fn new(charge: ResolvedCharge, reading: Reading, account: &Account) -> Self {
        Self { charge, reading, decided_by: DecidedBy::of(account) }
    }

    /// The limit, with the quota that was applied.
    pub fn limit(&self) -> &Limit {
        &self.charge.limit
    }

    /// The key.
    pub fn key(&self) -> &Key {
        &self.charge.key
    }

    /// The tenant, if the key is [a pool that tenants share](crate::Rule::fair_by).
    pub fn tenant(&self) -> Option<&Key> {
        self.charge.tenant.as_ref().map(|tenant| &tenant.key)
    }

    /// Whether the pool had room for the request, and the tenant's share of it had not.
    pub fn is_over_share(&self) -> bool {
        self.reading.is_over_share
    }

    /// What the request asked for.
    pub fn cost(&self) -> u64 {
        self.charge.cost
    }

    /// The units that are left, of the limit and any credits. Overage can be admitted beyond them. For a tenant of a pool, they
    /// are what it could spend now.
    pub fn remaining(&self) -> u64 {
        self.reading.remaining
    }

    /// The units that count against the key. In debt or in overage they are more than the quota. What credits paid is
    /// left out. For a tenant of a pool, they are what it holds or has recently used.
    pub fn used(&self) -> u64 {
        self.reading.used_by(&self.charge)
    }

    /// The [credits](crate::Quota::with_credits) that are left.
    pub fn credits(&self) -> u64 {
        Balance::of(&self.reading).credits(&self.charge.quota())
    }

    /// All the credits that the key has ever spent.
    pub fn credits_spent(&self) -> u64 {
        self.reading.credits_spent
    }

    /// The units by which a billing period is past today's limit, up to the overage that its plan allows. An override can
    /// leave more than that [used](Self::used).
    pub fn overage(&self) -> u64 {
        let quota = self.charge.quota();
        self.used().saturating_sub(quota.limit()).min(quota.overage())
    }

    /// What would still be admitted, overage included. Clients are told this, as they stop at zero.
    pub(crate) fn available(&self) -> u64 {
        let quota = self.charge.quota();
        if quota.overage() == 0 || self.reading.blocked > 0 {
            return self.reading.remaining;
        }
        self.reading.remaining + quota.ceiling().saturating_sub(self.reading.used.max(quota.limit()))
    }

    /// The shortest wait after which more units are left. Zero if none are used, and for slots, which can be freed
    /// at any time. A billing period always gives its end.
    pub fn reset(&self) -> Duration {
        Duration::from_millis(match self.charge.quota().kind() {
            Kind::Rate(_) | Kind::BillingPeriod { .. } => self.reading.reset,
            Kind::Slots => self.reading.blocked,
        })
    }

    /// The shortest wait after which this limit has room for the request: zero if it had, and
    /// `None` if it never can.
    pub fn retry_after(&self) -> Option<Duration> {
        self.reading.retry_after()
    }

    /// How long the key stays [blocked](Limit::block_for), if it is.
    pub fn blocked_for(&self) -> Option<Duration> {
        (self.reading.blocked > 0).then(|| Duration::from_millis(self.reading.blocked))
    }

    /// What decided this limit.
    pub fn decided_by(&self) -> DecidedBy {
        self.decided_by
    }

    /// The time since the epoch at which a `wait` of this usage is over.
    pub(crate) fn time_after(&self, wait: Duration, clock: &Clock) -> Duration {
        let quota = self.charge.quota();
        let by_our_clock = clock.wall_ms() + wait.as_millis() as u64;
        // The wait was measured a moment ago, by Redis's clock. A fixed window's end is known exactly.
        let ends_with_window =
            quota.algorithm() == Algorithm::FixedWindow && self.reading.blocked == 0 && !wait.is_zero();
        Duration::from_millis(match self.reading.refund_tag {
            _ if !ends_with_window => by_our_clock,
            0 => {
                let window = quota.window(by_our_clock);
                if by_our_clock - window.start < window.end - by_our_clock {
                    window.start
                } else {
                    window.end
                }
            }
            window_start => quota.window(window_start).end,
        })
    }

    pub(crate) fn is_violated(&self) -> bool {
        !self.reading.fits()
    }
}

impl DecidedBy {
    pub(crate) fn of(account: &Account) -> Self {
        match account {
            Account::Memory
            | Account::InBacklog
            | Account::Unconfirmed(_)
            | Account::Unsent
            | Account::Local(_) => Self::Local,
            Account::Redis => Self::Redis,
            Account::Lease(_) => Self::Lease,
        }
    }
}
