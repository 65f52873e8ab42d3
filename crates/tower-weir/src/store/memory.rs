//! Counters in this process.

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{Answer, Operation};
use crate::{
    algorithm::{Counter, Reading},
    charge::Charge,
    clock::Clock,
    table::{Entry, SHARDS, Shard, Table},
};

pub(crate) struct MemoryStore {
    table: Table<Slot>,
    clock: Clock,
}

struct Slot {
    counter: Counter,
    period: u64,
}

impl Entry for Slot {
    fn is_stale(&self, now: u64) -> bool {
        // The spare second covers a small step back of the clock, as the expiry does in Redis.
        self.counter.is_idle(now.saturating_sub(1000), self.period)
    }

    fn heap_size(&self) -> usize {
        self.counter.heap_size()
    }
}

impl MemoryStore {
    pub(crate) fn new(bytes: usize, clock: Clock) -> Self {
        Self { table: Table::new(bytes), clock }
    }

    pub(crate) fn run<'a>(
        &self,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge> + Clone,
    ) -> Answer {
        let mut locked = Locked::new(&self.table, charges.clone());
        let now = self.clock.now_ms();
        let admitted =
            operation == Operation::Charge && charges.clone().all(|charge| locked.fits(charge, now));
        let readings = charges.map(|charge| apply(locked.shard(charge), operation, admitted, charge, now));
        Answer { admitted, readings: readings.collect() }
    }
}

fn apply(
    shard: &mut Shard<Slot>,
    operation: Operation,
    admitted: bool,
    charge: &Charge,
    now: u64,
) -> Reading {
    let (id, quota, cost) = (charge.counter, charge.quota(), charge.cost);
    if operation == Operation::Reset {
        shard.remove(id);
    }
    let takes = admitted || operation == Operation::Force;
    let step = |counter: &mut Counter| match operation {
        _ if takes => counter.admit(now, quota, cost),
        Operation::Charge => counter.deny(now, quota, cost, charge.limit.block_ms()),
        Operation::Refund { mark } => {
            counter.refund(now, quota, cost, mark);
            Reading::default()
        }
        _ => counter.peek(now, quota, cost),
    };
    shard.update(id, |slot| step(&mut slot.counter)).unwrap_or_else(|| {
        let mut counter = Counter::new(quota.algorithm());
        let reading = step(&mut counter);
        if takes && cost > 0 {
            shard.insert(id, Slot { counter, period: quota.period_ms() }, now);
        }
        reading
    })
}

/// The shards that one request touches, locked in order so that requests cannot deadlock.
struct Locked<'a> {
    /// One bit for each shard.
    wanted: u32,
    guards: SmallVec<[MutexGuard<'a, Shard<Slot>>; 4]>,
}

impl<'a> Locked<'a> {
    fn new<'c>(table: &'a Table<Slot>, charges: impl Iterator<Item = &'c Charge>) -> Self {
        let wanted = charges.fold(0, |bits, charge| bits | 1 << charge.counter.shard(SHARDS));
        let indices = (0..SHARDS).filter(|index| wanted & 1 << index != 0);
        Self { wanted, guards: indices.map(|index| table.lock_shard(index)).collect() }
    }

    fn shard(&mut self, charge: &Charge) -> &mut Shard<Slot> {
        let before = self.wanted & ((1 << charge.counter.shard(SHARDS)) - 1);
        &mut self.guards[before.count_ones() as usize]
    }

    fn fits(&mut self, charge: &Charge, now: u64) -> bool {
        let (quota, cost) = (charge.quota(), charge.cost);
        let slot = self.shard(charge).peek(charge.counter);
        slot.map_or(quota.could_fit(cost), |slot| slot.counter.fits(now, quota, cost))
    }
}
