//! The one kind of local table: sharded, capped in bytes, and self-cleaning.

mod shard;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

pub(crate) use self::shard::Shard;
use crate::{
    model::{Clock, CounterId, Now},
    observe::Problems,
};

/// A table has at least this many shards, and fewer than twice as many.
const MIN_SHARDS: usize = 16;
const PUTS_AT_ONCE: usize = 32;

/// What a [`Table`] needs to know of its values.
pub(crate) trait Expiring {
    /// Whether the entry can go without anybody noticing.
    fn is_stale(&self, now: Now) -> bool;

    fn heap_size(&self) -> usize {
        0
    }

    /// Whether the entry is only a copy of what Redis holds, so that evicting it loses no count.
    fn is_a_copy(&self) -> bool {
        false
    }
}

/// When full, a table forgets the keys that were seen only once first, so a flood of one-time
/// clients does not free a busy one.
pub(crate) struct Table<V>(Box<[Lock<V>]>);

pub(crate) type ShardGuard<'a, V> = MappedMutexGuard<'a, Shard<V>>;

/// The alignment keeps two shards' locks out of one cache line.
#[repr(align(128))]
struct Lock<V>(Mutex<Buffered<V>>);

struct Buffered<V> {
    shard: Shard<V>,
    /// Entries that go into the shard before anybody next looks at it.
    to_put: Vec<(CounterId, V)>,
}

impl<V: Expiring> Table<V> {
    /// A table whose entries only save work, so that evicting one is no loss.
    pub(crate) fn new(bytes: usize, clock: &Clock) -> Self {
        Self::reporting_evictions(bytes, clock, None)
    }

    pub(crate) fn reporting_evictions(bytes: usize, clock: &Clock, problems: Option<Arc<Problems>>) -> Self {
        // A hash table's size is a power of two, and a full shard fills three quarters of one. So it is the number of
        // shards that fits the table to any number of bytes.
        let bytes_per_bucket = Shard::<V>::ENTRY_BYTES * 3 / 4;
        let all_buckets = (bytes / bytes_per_bucket).max(4 * MIN_SHARDS);
        let buckets = 1 << (all_buckets / MIN_SHARDS).ilog2();
        let new_shard = |_| {
            let shard = Shard::new(buckets * bytes_per_bucket, clock.clone(), problems.clone());
            Lock(Mutex::new(Buffered { shard, to_put: Vec::new() }))
        };
        Self((0..all_buckets / buckets).map(new_shard).collect())
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn shard_of(&self, id: CounterId) -> usize {
        id.shard(self.shard_count())
    }

    #[inline]
    pub(crate) fn lock(&self, id: CounterId) -> ShardGuard<'_, V> {
        self.lock_shard(self.shard_of(id))
    }

    #[inline]
    pub(crate) fn lock_shard(&self, index: usize) -> ShardGuard<'_, V> {
        let mut buffered = self.0[index].0.lock();
        if !buffered.to_put.is_empty() {
            buffered.put_all();
        }
        MutexGuard::map(buffered, |buffered| &mut buffered.shard)
    }

    /// Like [`Shard::put`], for a table that is written far more often than it is read. Most of a put's time is a wait for
    /// main memory, and puts that go together share that wait.
    pub(crate) fn put_soon(&self, id: CounterId, value: V) {
        let mut buffered = self.0[self.shard_of(id)].0.lock();
        buffered.to_put.push((id, value));
        if buffered.to_put.len() == PUTS_AT_ONCE {
            buffered.put_all();
        }
    }
}

impl<V: Expiring> Buffered<V> {
    fn put_all(&mut self) {
        // These reads do not depend on each other, so the processor fetches their entries side by side.
        for (id, _) in &self.to_put {
            std::hint::black_box(self.shard.peek(*id));
        }
        for (id, value) in self.to_put.drain(..) {
            self.shard.put(id, value);
        }
    }
}

/// The time at which the last entry of a table ends. It lets a request see with one atomic load that the table is
/// empty.
#[derive(Default)]
pub(crate) struct Horizon(AtomicU64);

impl Horizon {
    /// `until` is by the steady clock.
    pub(crate) fn extend(&self, until: u64) {
        self.0.fetch_max(until, Relaxed);
    }

    #[inline]
    pub(crate) fn is_ahead(&self, clock: &Clock) -> bool {
        self.time_if_ahead(clock).is_some()
    }

    /// The steady clock's time, if any entry may not have ended by then.
    #[inline]
    pub(crate) fn time_if_ahead(&self, clock: &Clock) -> Option<u64> {
        let until = Some(self.0.load(Relaxed)).filter(|until| *until > 0)?;
        let now = clock.steady_ms();
        // Once the time has passed it is cleared, so that later calls need not read the clock. Clearing fails if an
        // entry has just been added.
        (now < until || self.0.compare_exchange(until, 0, Relaxed, Relaxed).is_err()).then_some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Charge, Key, Limit, ManualClock, Quota};

    /// When it goes stale, and the heap that it claims.
    impl Expiring for (u64, usize) {
        fn is_stale(&self, now: Now) -> bool {
            self.0 <= now.steady
        }

        fn heap_size(&self) -> usize {
            self.1
        }
    }

    fn ids(count: usize) -> Vec<CounterId> {
        let limit = Limit::new("test", Quota::per_day(1));
        (0..count).map(|n| Charge::new(&limit, &Key::id(n)).counter).collect()
    }

    fn sum(table: &Table<(u64, usize)>, of: impl Fn(&Shard<(u64, usize)>) -> usize) -> usize {
        (0..table.shard_count()).map(|index| of(&table.lock_shard(index))).sum()
    }

    fn insert_all(table: &Table<(u64, usize)>, ids: &[CounterId]) {
        ids.iter().for_each(|&id| table.lock(id).insert(id, (u64::MAX, 0)));
    }

    fn count_known(table: &Table<(u64, usize)>, ids: &[CounterId]) -> usize {
        ids.iter().filter(|&&id| table.lock(id).update(id, |_| {}).is_some()).count()
    }

    #[test]
    fn stale_entries_go_long_before_the_cap() {
        let clock = ManualClock::default();
        let table = Table::new(1 << 30, &clock.clone().into());
        for (now, id) in (0..).zip(ids(50_000)) {
            clock.set(std::time::Duration::from_millis(now));
            table.lock(id).insert(id, (now + 10, 0));
        }
        assert!(sum(&table, |shard| shard.iter().count()) < 2000);
    }

    #[test]
    fn a_flood_fills_a_table_of_any_size_and_allocates_no_more_than_its_cap() {
        let ids = ids(200_000);
        for cap in [700_000, 1_000_000, 1_300_000] {
            let table = Table::new(cap, &Clock::default());
            insert_all(&table, &ids);
            assert!(sum(&table, Shard::allocated_bytes) <= cap);
            let entries = sum(&table, |shard| shard.iter().count());
            assert!(entries * Shard::<(u64, usize)>::ENTRY_BYTES > cap * 9 / 10);
        }
    }

    #[test]
    fn entries_that_grow_evict_others() {
        let table = Table::new(1 << 20, &Clock::default());
        let ids = ids(50_000);
        insert_all(&table, &ids);
        for &id in &ids {
            table.lock(id).update(id, |entry| entry.1 = 1000);
        }
        let bytes = |(_, entry): (_, &(u64, usize))| Shard::<(u64, usize)>::ENTRY_BYTES + entry.1;
        assert!(sum(&table, |shard| shard.iter().map(bytes).sum()) <= 1 << 20);
    }

    #[test]
    fn a_flood_of_one_time_keys_evicts_no_key_that_came_twice() {
        let table = Table::new(1 << 20, &Clock::default());
        let ids = ids(200_000);
        let (regulars, flood) = ids.split_at(10_000);
        insert_all(&table, regulars);
        assert_eq!(count_known(&table, regulars), regulars.len());
        insert_all(&table, flood);
        assert_eq!(count_known(&table, regulars), regulars.len());
    }

    #[test]
    fn new_keys_find_room_in_a_table_that_is_full_of_regulars() {
        let table = Table::new(1 << 20, &Clock::default());
        let ids = ids(50_000);
        let (regulars, newcomers) = ids.split_at(49_950);
        for id in regulars.chunks(1) {
            insert_all(&table, id);
            assert_eq!(count_known(&table, id), 1);
        }
        insert_all(&table, newcomers);
        assert_eq!(count_known(&table, newcomers), newcomers.len());
    }
}
