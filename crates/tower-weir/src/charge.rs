//! One limit's part in a request.

use std::{
    hash::{BuildHasher, Hasher, RandomState},
    sync::LazyLock,
};

use siphasher::sip128::{Hasher128, SipHasher13};

use crate::{key::Key, limit::Limit, quota::Quota};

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

/// Stands for a key, a limit's name, an algorithm, a period and a store in local tables: a 128-bit
/// hash under a secret that is new in each process, so that nobody can aim at a collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CounterId(u64, u64);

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
        Self { counter: CounterId::new(&limit, &key), limit, key, cost: 1 }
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

impl CounterId {
    fn new(limit: &Limit, key: &Key) -> Self {
        static HASHER: LazyLock<SipHasher13> = LazyLock::new(|| {
            let random = RandomState::new();
            SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1))
        });
        let (quota, key) = (limit.quota(), key.as_str());
        let mut hasher = *HASHER;
        let kind = (quota.algorithm() as u64) << 1 | u64::from(limit.is_per_instance());
        hasher.write_u64(quota.period_ms() << 16 | kind << 8 | key.len() as u64);
        hasher.write(key.as_bytes());
        hasher.write(limit.stored_name().as_bytes());
        let hash = hasher.finish128();
        Self(hash.h1, hash.h2)
    }

    /// Which of `shards` tables holds this counter.
    pub(crate) fn shard(self, shards: usize) -> usize {
        self.0 as usize % shards
    }
}
