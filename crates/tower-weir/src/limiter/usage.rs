use std::time::Duration;

use crate::{algorithm::Reading, charge::Charge, key::Key, limit::Limit};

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

/// How one key stands under one limit, after a decision.
#[derive(Clone, Debug)]
pub struct Usage {
    pub(super) charge: Charge,
    pub(super) reading: Reading,
    pub(super) decided_by: DecidedBy,
}

impl Usage {
    /// The limit, with the quota that was applied.
    pub fn limit(&self) -> &Limit {
        &self.charge.limit
    }

    /// The key.
    pub fn key(&self) -> &Key {
        &self.charge.key
    }

    /// What the request asked for.
    pub fn cost(&self) -> u64 {
        self.charge.cost
    }

    /// The units that are left.
    pub fn remaining(&self) -> u64 {
        self.reading.remaining
    }

    /// The shortest wait after which more units are left. Zero if none are used.
    pub fn reset(&self) -> Duration {
        Duration::from_millis(self.reading.reset)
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

    pub(crate) fn is_violated(&self) -> bool {
        !self.reading.fits()
    }
}
