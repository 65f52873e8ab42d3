//! What each tenant has of a pool that is counted in this process.

use std::sync::Arc;

use super::{
    operation::Operation,
    table::{Expiring, Table},
};
use crate::{
    algorithm::{Holding, Reading},
    model::{Charge, Clock, Now},
    observe::Problems,
};

pub(super) struct Tenants(Table<StoredTenant>);

struct StoredTenant {
    holding: Holding,
    idle_from: u64,
}

impl Expiring for StoredTenant {
    fn is_stale(&self, now: Now) -> bool {
        now.steady >= self.idle_from
    }
}

impl Tenants {
    pub(super) fn new(bytes: usize, clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self(Table::reporting_evictions(bytes, clock, Some(problems.clone())))
    }

    /// Whether a fair charge is within its tenant's share, given this reading of the `pool`.
    pub(super) fn allows(&self, charge: &Charge, pool: &Reading, now: u64) -> bool {
        let quota = &charge.quota();
        let portion = self.holding(charge).portion(now, quota, charge.weight());
        portion.allows(quota, quota.burst().saturating_sub(pool.used), charge.cost)
    }

    /// Does to the tenant what `operation` has done to the `pool`, and gives the reading as the tenant sees it.
    pub(super) fn follow(
        &self,
        operation: Operation,
        is_admitted: bool,
        charge: &Charge,
        pool: Reading,
        now: u64,
    ) -> Reading {
        let quota = &charge.quota();
        let mut holding = self.holding(charge);
        let takes = is_admitted || operation == Operation::Force;
        match operation {
            _ if takes && charge.cost > 0 => holding.add(now, quota, charge.cost as f64),
            Operation::Refund { .. } => holding.add(now, quota, -(charge.cost as f64)),
            Operation::Reset if !quota.is_concurrent() => holding = Holding::default(),
            _ => {}
        }
        let id = charge.asker();
        let idle_from = holding.idle_from(quota);
        match idle_from {
            0 => self.0.lock(id).remove(id),
            _ => self.0.lock(id).put(id, StoredTenant { holding, idle_from }),
        }
        let is_over_share = !takes && !self.allows(charge, &pool, now);
        holding.portion(now, quota, charge.weight()).reading(pool, quota, is_over_share)
    }

    fn holding(&self, charge: &Charge) -> Holding {
        let id = charge.asker();
        self.0.lock(id).peek(id).map(|stored| stored.holding).unwrap_or_default()
    }
}
