//! What the memory store keeps of a block besides its counter, as `block_records.lua` does in Redis. A record carries a
//! block over to another algorithm or period, and says whether a refund may lift it.

use std::sync::Arc;

use super::table::{Expiring, Table};
use crate::{
    model::{Charge, Clock, CounterId, Now, Quota},
    observe::Problems,
};

pub(super) struct BlockRecords {
    table: Table<Record>,
    clock: Clock,
}

/// Why a counter is blocked. The times are by the counter's own clock.
#[derive(Clone, Copy)]
pub(super) struct Cause {
    pub(super) blocked_until: u64,
    /// An operator's block holds until then, whatever is refunded.
    pub(super) operator_until: u64,
    /// The cost of the request that started the block, or 0 if none did.
    pub(super) denied_cost: u64,
}

struct Record {
    counter: CounterId,
    quota: Quota,
    cause: Cause,
    /// By the steady clock.
    until: u64,
}

impl Expiring for Record {
    fn is_stale(&self, now: Now) -> bool {
        now.steady >= self.until
    }
}

impl BlockRecords {
    pub(super) fn new(bytes: usize, clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self { table: Table::reporting_evictions(bytes, clock, Some(problems.clone())), clock: clock.clone() }
    }

    /// The time left of a block that the key got on another counter of the same limit.
    pub(super) fn inherited(&self, charge: &Charge) -> Option<u64> {
        let id = id_of(charge);
        let until = self.table.lock(id).peek(id).filter(|record| record.counter != charge.counter)?.until;
        Some(until.saturating_sub(self.clock.steady_ms())).filter(|left| *left > 0)
    }

    /// The quota under which the key was blocked, if it has a record.
    pub(super) fn quota(&self, charge: &Charge) -> Option<Quota> {
        let id = id_of(charge);
        self.table.lock(id).peek(id).map(|record| record.quota)
    }

    /// The cause of the block on the charge's counter. Without a record, no refund may lift it.
    pub(super) fn cause(&self, charge: &Charge, blocked_until: u64) -> Cause {
        let id = id_of(charge);
        let shard = self.table.lock(id);
        let is_current = |record: &&Record| {
            record.counter == charge.counter && record.cause.blocked_until == blocked_until
        };
        let unknown = Cause { blocked_until, operator_until: blocked_until, denied_cost: 0 };
        shard.peek(id).filter(is_current).map_or(unknown, |record| record.cause)
    }

    /// `now` is by the counter's clock.
    pub(super) fn set(&self, charge: &Charge, cause: Cause, now: u64) {
        if charge.limit.records_blocks() {
            let id = id_of(charge);
            let until = self.clock.steady_ms() + cause.blocked_until.saturating_sub(now);
            self.table
                .lock(id)
                .put(id, Record { counter: charge.counter, quota: charge.quota(), cause, until });
        }
    }

    pub(super) fn remove(&self, charge: &Charge) {
        let id = id_of(charge);
        self.table.lock(id).remove(id);
    }
}

fn id_of(charge: &Charge) -> CounterId {
    charge.limit.series().id_by_name(&charge.key)
}
