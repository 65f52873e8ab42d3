//! The ids of the records and refunds that were made in memory. Redis keeps those that were made there.

use std::sync::Arc;

use crate::{
    model::{Charge, Clock, Now, ONCE_KEPT_MS, StoreError},
    observe::Problems,
    store::{
        Operation,
        table::{Expiring, Table},
    },
};

const BYTES: usize = 8 << 20;

pub(crate) struct SeenIds {
    table: Table<Seen>,
    clock: Clock,
}

struct Seen {
    units: u64,
    until: u64,
}

impl Expiring for Seen {
    fn is_stale(&self, now: Now) -> bool {
        now.steady >= self.until
    }
}

impl SeenIds {
    pub(super) fn new(clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self { table: Table::reporting_evictions(BYTES, clock, Some(problems.clone())), clock: clock.clone() }
    }

    /// Whether the charge has an id that was seen before. If it was not, it has been now.
    pub(super) fn is_repeat(&self, operation: Operation, charge: &Charge) -> Result<bool, StoreError> {
        let Charge { limit, key, cost, once: Some(id), .. } = charge else { return Ok(false) };
        let counter = id.counter(limit, key, operation.is_refund());
        let now = self.clock.now();
        let mut shard = self.table.lock(counter);
        match shard.peek(counter).filter(|seen| !seen.is_stale(now)) {
            Some(seen) if seen.units == *cost => Ok(true),
            Some(_) => Err(id.has_other_units(limit, key, *cost)),
            None => {
                shard.put(counter, Seen { units: *cost, until: now.steady + ONCE_KEPT_MS });
                Ok(false)
            }
        }
    }
}
