//! What tenants have of the pools in this process. Each call comes under the lock of its pool's counter.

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

pub(super) struct Tenants(Table<Stored>);

struct Stored {
    holding: Holding,
    idle_from: u64,
}

impl Expiring for Stored {
    fn is_stale(&self, now: Now) -> bool {
        now.steady >= self.idle_from
    }
}

impl Tenants {
    pub(super) fn new(bytes: usize, clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self(Table::reporting_evictions(bytes, clock, Some(problems.clone())))
    }

    /// Whether a fair charge is within its tenant's share, while the `pool` stands so.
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
        let (quota, mut holding) = (&charge.quota(), self.holding(charge));
        let takes = is_admitted || operation == Operation::Force;
        match operation {
            _ if takes && charge.cost > 0 => holding.add(now, quota, charge.cost as f64),
            Operation::Refund { .. } => holding.add(now, quota, -(charge.cost as f64)),
            Operation::Reset if !quota.is_concurrent() => holding = Holding::default(),
            _ => {}
        }
        let (id, idle_from) = (charge.asker(), holding.idle_from(quota));
        match idle_from {
            0 => self.0.lock(id).remove(id),
            _ => self.0.lock(id).put(id, Stored { holding, idle_from }),
        }
        let is_short = !takes && !self.allows(charge, &pool, now);
        holding.portion(now, quota, charge.weight()).reading(pool, quota, is_short)
    }

    fn holding(&self, charge: &Charge) -> Holding {
        let id = charge.asker();
        self.0.lock(id).peek(id).map(|stored| stored.holding).unwrap_or_default()
    }
}
