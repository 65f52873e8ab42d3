//! Counters in this process.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{
    block_records::{BlockRecords, Cause},
    operation::{Answer, Operation},
    table::{Expiring, Shard, ShardGuard, Table},
    tenants::Tenants,
};
use crate::{
    algorithm::{Counter, Reading, Records},
    model::{Algorithm, Charge, Clock, CounterId, Key, Kind, Limit, Now, Quota},
    observe::Problems,
};

pub(crate) struct MemoryStore {
    counters: Table<Stored>,
    /// Each block again, as a counter that holds nothing else. A flood of new keys can push a counter out
    /// of its table, but does not reach this one.
    blocks: Table<Stored>,
    block_records: BlockRecords,
    has_blocks: AtomicBool,
    tenants: Tenants,
    clock: Clock,
}

struct Stored {
    counter: Counter,
    period: u64,
}

/// A fixed window ends at a time of day. The other algorithms only measure how much time has passed, so
/// they count by the steady clock, and a step of the system's neither refills nor freezes them.
fn follows_wall_clock(quota: Quota) -> bool {
    quota.algorithm() == Algorithm::FixedWindow
}

impl Stored {
    fn new(counter: Counter, quota: Quota) -> Self {
        Self { counter, period: quota.period_ms() }
    }
}

impl Expiring for Stored {
    fn is_stale(&self, now: Now) -> bool {
        let now = if self.counter.has_fixed_windows() { now.wall } else { now.steady };
        // The spare second covers a small step back of the clock, as the expiry does in Redis.
        self.counter.is_idle(now.saturating_sub(1000), self.period)
    }

    fn heap_size(&self) -> usize {
        self.counter.heap_size()
    }
}

impl MemoryStore {
    pub(crate) fn new(bytes: usize, clock: Clock, problems: &Arc<Problems>) -> Self {
        let table = |bytes| Table::reporting_evictions(bytes, &clock, Some(problems.clone()));
        let for_blocks = bytes / 8;
        let for_tenants = bytes / 8;
        let counters = table(bytes - for_blocks - for_tenants);
        let blocks = table(for_blocks * 2 / 3);
        let block_records = BlockRecords::new(for_blocks / 3, &clock, problems);
        let tenants = Tenants::new(for_tenants, &clock, problems);
        Self { counters, blocks, block_records, has_blocks: AtomicBool::new(false), tenants, clock }
    }

    /// Runs `operation` on all the charges, atomically.
    pub(crate) fn run<'a>(
        &self,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge> + Clone,
    ) -> Answer {
        let mut locked = Locked::new(&self.counters, charges.clone());
        let now = self.clock.now();
        let time = |charge: &Charge| if follows_wall_clock(charge.quota()) { now.wall } else { now.steady };
        charges
            .clone()
            .for_each(|charge| self.prepare(locked.shard(charge), operation, charge, time(charge)));
        let mut fits = |charge: &Charge| {
            let bounds = &charge.limit.bounds();
            let cost = charge.cost;
            let now = time(charge);
            let fits = |counter: &Counter| {
                counter.fits(now, bounds, cost)
                    && (charge.tenant.is_none()
                        || self.tenants.allows(charge, &counter.peek(now, bounds, cost), now))
            };
            match locked.shard(charge).peek(charge.counter) {
                Some(stored) => fits(&stored.counter),
                None => fits(&self.new_counter(charge)),
            }
        };
        let admitted = operation == Operation::Charge && charges.clone().all(&mut fits);
        let apply = |charge: &Charge| {
            let shard = locked.shard(charge);
            let now = time(charge);
            if charge.tenant.is_none() {
                return self.apply(shard, operation, Some(admitted), charge, now).1;
            }
            // An estimate has to be high in a pool, so all that it did not use comes back.
            let whole = if let Operation::Refund { .. } = operation {
                Operation::Refund { tag: Reading::LATEST }
            } else {
                operation
            };
            let (_, pool) = self.apply(shard, whole, Some(admitted), charge, now);
            self.tenants.follow(operation, admitted, charge, pool, now)
        };
        Answer { admitted, readings: charges.map(apply).collect(), records: None }
    }

    /// Runs `operation` on one counter. Gives whether that admitted the charge, and the reading.
    pub(crate) fn run_one(&self, operation: Operation, charge: &Charge) -> (bool, Reading) {
        if charge.tenant.is_some() {
            let answer = self.run(operation, std::iter::once(charge));
            return (answer.admitted, answer.first());
        }
        let mut shard = self.counters.lock(charge.counter);
        let now =
            if follows_wall_clock(charge.quota()) { self.clock.wall_ms() } else { self.clock.steady_ms() };
        self.prepare(&mut shard, operation, charge, now);
        self.apply(&mut shard, operation, None, charge, now)
    }

    /// All that is kept of a billing period's past.
    pub(crate) fn records(&self, charge: &Charge) -> Records {
        let at = self.clock.wall_ms();
        let shard = self.counters.lock(charge.counter);
        let history = shard.peek(charge.counter).and_then(|stored| stored.counter.history());
        history.map_or(Records { at, ..Records::default() }, |history| history.records(at))
    }

    /// The keys that have a history under a billing period's `limit`.
    pub(crate) fn billed_keys(&self, limit: &Limit) -> Vec<Key> {
        let now = self.clock.now();
        let mut keys = Vec::new();
        for index in 0..self.counters.shard_count() {
            for (id, stored) in
                self.counters.lock_shard(index).iter().filter(|(_, stored)| !stored.is_stale(now))
            {
                let key = stored.counter.history().and_then(|history| history.key.as_ref());
                keys.extend(
                    key.filter(|key| limit.series().counter_id(key, limit.is_per_instance()) == id).cloned(),
                );
            }
        }
        keys
    }

    /// Forgets a counter that is known only by its id.
    pub(crate) fn remove(&self, id: CounterId) {
        self.counters.lock(id).remove(id);
        self.blocks.lock(id).remove(id);
    }

    /// Brings a counter up to date with a step back of the system's clock, and with a block on another of its limit's counters.
    #[inline]
    fn prepare(&self, shard: &mut Shard<Stored>, operation: Operation, charge: &Charge, now: u64) {
        let quota = charge.quota();
        if matches!(quota.kind(), Kind::Rate(Algorithm::FixedWindow)) && self.clock.manual_ms().is_none() {
            shard.update(charge.counter, |stored| stored.counter.rewind(now, quota));
        }
        if charge.limit.records_blocks()
            && !operation.lifts_blocks()
            && self.has_blocks.load(Relaxed)
            && let Some(left) = self.block_records.inherited(charge)
        {
            let block = |counter: &mut Counter| {
                counter.block(now, &charge.limit.bounds(), left);
                self.keep_block(charge, counter);
            };
            if shard.update(charge.counter, |stored| block(&mut stored.counter)).is_none() {
                block(&mut self.new_counter(charge));
            }
        }
    }

    /// `admitted` is the verdict on the whole request, or `None` if this counter has the only say.
    fn apply(
        &self,
        shard: &mut Shard<Stored>,
        operation: Operation,
        admitted: Option<bool>,
        charge: &Charge,
        now: u64,
    ) -> (bool, Reading) {
        let id = charge.counter;
        let bounds = &charge.limit.bounds();
        let cost = charge.cost;
        let quota = bounds.quota;
        if operation == Operation::Reset {
            // Requests in flight still hold their slots, and would later free those of others.
            if quota.is_concurrent() {
                shard.update(id, |stored| stored.counter.unblock());
            } else {
                shard.remove(id);
            }
        }
        if operation.lifts_blocks() && self.has_blocks.load(Relaxed) {
            self.blocks.lock(id).remove(id);
            self.block_records.remove(charge);
        }
        let change = |counter: &mut Counter| {
            if admitted.unwrap_or_else(|| operation == Operation::Charge && counter.fits(now, bounds, cost)) {
                return (true, counter.admit(now, bounds, cost));
            }
            match operation {
                Operation::Charge => {
                    if counter.start_block(now, bounds, cost) {
                        let blocked_until = counter.blocked_until();
                        let cause = Cause { blocked_until, operator_until: 0, denied_cost: cost };
                        self.record_block(charge, counter, cause, now);
                    }
                }
                Operation::Block => {
                    let mut cause = self.block_records.cause(charge, counter.blocked_until());
                    cause.operator_until = cause.operator_until.max(counter.block(now, bounds, cost));
                    cause.blocked_until = counter.blocked_until();
                    self.record_block(charge, counter, cause, now);
                }
                Operation::Force => return (false, counter.force(now, bounds, cost, operation.made(charge))),
                Operation::Refund { tag } => self.refund(counter, charge, tag, now),
                Operation::Unblock => counter.unblock(),
                Operation::Restart => counter.restart(now),
                Operation::Peek | Operation::Reset => {}
                Operation::Deny | Operation::Report(_) | Operation::Restate | Operation::Restore => {
                    debug_assert!(false, "{operation:?} is only for Redis")
                }
            }
            (false, counter.peek(now, bounds, cost))
        };
        if let Some(result) = shard.update(id, |stored| change(&mut stored.counter)) {
            return result;
        }
        let mut counter = self.new_counter(charge);
        let (admitted, reading) = change(&mut counter);
        if (admitted || operation == Operation::Force) && cost > 0 {
            if let Some(history) = counter.history_mut() {
                history.key = Some(charge.key.clone());
            }
            shard.insert(id, Stored::new(counter, quota));
        }
        (admitted, reading)
    }

    /// A settlement lifts a block if it makes room for the request that started the block. An operator's block stays.
    fn refund(&self, counter: &mut Counter, charge: &Charge, tag: u64, now: u64) {
        let bounds = &charge.limit.bounds();
        let operation = Operation::Refund { tag };
        let may_lift = counter.blocked_until() > now
            && charge.limit.records_blocks()
            && operation.is_settlement()
            && !bounds.quota.is_concurrent();
        let cause = may_lift.then(|| self.block_records.cause(charge, counter.blocked_until()));
        let cause =
            cause.filter(|cause| cause.denied_cost > 0 && !counter.has_room(now, bounds, cause.denied_cost));
        counter.refund(now, bounds, charge.cost, tag, operation.made(charge));
        if let Some(cause) = cause.filter(|cause| counter.has_room(now, bounds, cause.denied_cost)) {
            counter.shorten_block(cause.operator_until);
            let cause = Cause { blocked_until: cause.operator_until, denied_cost: 0, ..cause };
            self.record_block(charge, counter, cause, now);
        }
    }

    /// The quota under which the key was blocked, if its limit records blocks.
    pub(crate) fn blocked_quota(&self, charge: &Charge) -> Option<crate::model::Quota> {
        self.block_records.quota(charge)
    }

    fn record_block(&self, charge: &Charge, counter: &Counter, cause: Cause, now: u64) {
        self.keep_block(charge, counter);
        self.block_records.set(charge, cause, now);
    }

    fn keep_block(&self, charge: &Charge, counter: &Counter) {
        let block = Stored::new(counter.block_alone(&charge.quota()), charge.quota());
        self.has_blocks.store(true, Relaxed);
        self.blocks.lock(charge.counter).put(charge.counter, block);
    }

    /// The state of a counter that is not in the table: empty, but for a block that has outlived it.
    fn new_counter(&self, charge: &Charge) -> Counter {
        let quota = &charge.quota();
        if self.has_blocks.load(Relaxed)
            && let Some(block) = self.blocks.lock(charge.counter).peek(charge.counter)
        {
            return block.counter.block_alone(quota);
        }
        Counter::new(quota)
    }
}

/// The shards that one request touches, locked in order so that requests cannot deadlock.
struct Locked<'a> {
    table: &'a Table<Stored>,
    /// One bit for each shard.
    wanted: u32,
    guards: SmallVec<[ShardGuard<'a, Stored>; 4]>,
}

impl<'a> Locked<'a> {
    fn new<'c>(table: &'a Table<Stored>, charges: impl Iterator<Item = &'c Charge>) -> Self {
        let wanted = charges.fold(0, |bits, charge| bits | 1 << table.shard_of(charge.counter));
        let indices = (0..table.shard_count()).filter(|index| wanted & 1 << index != 0);
        Self { table, wanted, guards: indices.map(|index| table.lock_shard(index)).collect() }
    }

    fn shard(&mut self, charge: &Charge) -> &mut Shard<Stored> {
        let lower_shards = self.wanted & ((1 << self.table.shard_of(charge.counter)) - 1);
        &mut self.guards[lower_shards.count_ones() as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::ManualClock;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn a_step_of_the_system_clock_neither_refills_nor_freezes_logs_and_buckets() {
        for algorithm in [Algorithm::SlidingWindow, Algorithm::SlidingLog, Algorithm::TokenBucket] {
            let wall = ManualClock::new(DAY);
            let steady = ManualClock::new(DAY);
            let store = MemoryStore::new(8 << 20, Clock::apart(&wall, &steady), &Arc::new(Problems::new()));
            let limit = Limit::new("api", Quota::per_minute(1).with_algorithm(algorithm).unwrap());
            let admits =
                || store.run(Operation::Charge, [Charge::new(&limit, &Key::global())].iter()).admitted;
            assert!(admits());
            wall.set(2 * DAY);
            assert!(!admits(), "{algorithm} was refilled");
            wall.set(DAY / 2);
            steady.advance(Duration::from_secs(60));
            assert!(admits(), "{algorithm} is frozen");
        }
    }

    #[test]
    fn a_fixed_window_follows_a_step_back_of_more_than_its_period() {
        let quota = Quota::per_second(1).with_algorithm(Algorithm::FixedWindow).unwrap();
        let bounds = &Limit::new("api", quota).bounds();
        let mut counter = Counter::new(&quota);
        counter.admit(7_200_000, bounds, 1);
        counter.rewind(3_600_000, quota);
        assert!(!counter.fits(3_600_000, bounds, 1) && counter.fits(3_601_000, bounds, 1));
    }

    #[test]
    fn a_fixed_window_keeps_to_the_wall_clock() {
        let wall = ManualClock::new(DAY);
        let steady = ManualClock::new(DAY);
        let store = MemoryStore::new(8 << 20, Clock::apart(&wall, &steady), &Arc::new(Problems::new()));
        let limit = Limit::new("api", Quota::per_day(1).with_algorithm(Algorithm::FixedWindow).unwrap());
        let admits = || store.run(Operation::Charge, [Charge::new(&limit, &Key::global())].iter()).admitted;
        assert!(admits() && !admits());
        wall.set(2 * DAY);
        assert!(admits());
    }
}
