//! One limit's part in a request.

use crate::{identity::CounterId, key::Key, limit::Limit, quota::Quota};

/// Costs and debts saturate here, far above any limit and within what Lua counts exactly.
pub(crate) const MAX_UNITS: u64 = 100_000_000_000_000;

/// What one request costs one key under one limit, for [`check_all`](crate::Limiter::check_all)
/// and [`reserve_all`](crate::Limiter::reserve_all).
#[derive(Clone, Debug)]
pub struct Charge {
    pub(crate) limit: Limit,
    pub(crate) key: Key,
    pub(crate) cost: u64,
    pub(crate) counter: CounterId,
}

impl Charge {
    /// A charge of one unit.
    pub fn new(limit: &Limit, key: &Key) -> Self {
        Self::of(limit.clone(), key.clone())
    }

    /// Sets the cost. A cost of 0 charges nothing, and is denied only while the key is in debt or
    /// blocked.
    #[must_use]
    pub fn cost(mut self, units: u64) -> Self {
        self.cost = units.min(MAX_UNITS);
        self
    }

    pub(crate) fn of(limit: Limit, key: Key) -> Self {
        Self { counter: limit.series().counter_id(&key, limit.is_per_instance()), limit, key, cost: 1 }
    }

    pub(crate) fn quota(&self) -> Quota {
        self.limit.quota()
    }

    /// Whether the store would treat the two alike.
    pub(crate) fn equals(&self, other: &Self) -> bool {
        (self.counter, self.cost, self.quota(), self.limit.block_ms())
            == (other.counter, other.cost, other.quota(), other.limit.block_ms())
    }
}
