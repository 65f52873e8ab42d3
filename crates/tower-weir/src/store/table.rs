//! The one kind of local table: sharded, capped in bytes, and self-cleaning.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};
use quick_cache::{DefaultHashBuilder, Lifecycle, Weighter, unsync::Cache};

use crate::{
    model::{Clock, CounterId, Now},
    observe::{Problems, Reason},
};

pub(crate) const SHARDS: usize = 16;
/// The bytes of an entry's key, links and index, and of the memory of evicted keys.
const OVERHEAD: usize = 96;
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
pub(crate) struct Table<V>([Mutex<Shard<V>>; SHARDS]);

pub(crate) struct Shard<V> {
    cache: Cache<CounterId, V, Bytes, DefaultHashBuilder, Evictions>,
    /// Entries that go into the cache before anybody next looks at it.
    to_put: Vec<(CounterId, V)>,
    inserts_until_sweep: usize,
    clock: Clock,
}

#[derive(Clone)]
struct Bytes;

impl<V: Expiring> Weighter<CounterId, V> for Bytes {
    fn weight(&self, _: &CounterId, value: &V) -> u64 {
        (OVERHEAD + size_of::<V>() + value.heap_size()) as u64
    }
}

/// Reports the entries that are evicted while they still matter.
#[derive(Clone)]
struct Evictions {
    clock: Clock,
    problems: Option<Arc<Problems>>,
}

impl<V: Expiring> Lifecycle<CounterId, V> for Evictions {
    type RequestState = ();

    fn on_evict(&self, (): &mut (), _: CounterId, value: V) {
        if let Some(problems) = &self.problems
            && !value.is_a_copy()
            && !value.is_stale(self.clock.now())
        {
            problems.uncounted(
                Reason::Evicted,
                "the table is full; raise `LimiterBuilder::max_memory`, or count in Redis",
            );
        }
    }
}

impl<V: Expiring> Table<V> {
    /// A table whose entries only save work, so that evicting one is no loss.
    pub(crate) fn new(bytes: usize, clock: &Clock) -> Self {
        Self::reporting_evictions(bytes, clock, None)
    }

    pub(crate) fn reporting_evictions(bytes: usize, clock: &Clock, problems: Option<Arc<Problems>>) -> Self {
        let bytes = bytes / SHARDS;
        let entries = bytes / (OVERHEAD + size_of::<V>());
        let evictions = Evictions { clock: clock.clone(), problems };
        Self(std::array::from_fn(|_| {
            let cache =
                Cache::with(entries, bytes as u64, Bytes, DefaultHashBuilder::default(), evictions.clone());
            Mutex::new(Shard { cache, to_put: Vec::new(), inserts_until_sweep: 0, clock: clock.clone() })
        }))
    }

    pub(crate) fn lock(&self, id: CounterId) -> MutexGuard<'_, Shard<V>> {
        self.lock_shard(id.shard(SHARDS))
    }

    pub(crate) fn lock_shard(&self, index: usize) -> MutexGuard<'_, Shard<V>> {
        let mut shard = self.0[index].lock();
        if !shard.to_put.is_empty() {
            shard.put_all();
        }
        shard
    }

    /// Like [`Shard::put`], for a table that is written far more often than it is read. Most of a put's time is a wait for
    /// main memory, and puts that go together share that wait.
    pub(crate) fn put_soon(&self, id: CounterId, value: V) {
        let mut shard = self.0[id.shard(SHARDS)].lock();
        shard.to_put.push((id, value));
        if shard.to_put.len() == PUTS_AT_ONCE {
            shard.put_all();
        }
    }
}

impl<V: Expiring> Shard<V> {
    /// Reads an entry without counting that as a use of it.
    pub(crate) fn peek(&self, id: CounterId) -> Option<&V> {
        self.cache.peek(&id)
    }

    pub(crate) fn update<R>(&mut self, id: CounterId, change: impl FnOnce(&mut V) -> R) -> Option<R> {
        let result = self.cache.get_mut(&id).map(|mut value| change(&mut value));
        // An entry that grows in place evicts nothing by itself.
        if self.cache.weight() > self.cache.capacity() {
            self.cache.set_capacity(self.cache.capacity());
        }
        result
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (CounterId, &V)> {
        self.cache.iter().map(|(id, value)| (*id, value))
    }

    pub(crate) fn insert(&mut self, id: CounterId, value: V) {
        // Stale entries are swept out after a quarter as many inserts as there are entries. That needs no
        // task, and costs each insert about four looks at an entry.
        if self.inserts_until_sweep == 0 {
            let now = self.clock.now();
            self.cache.retain(|_, value| !value.is_stale(now));
            self.inserts_until_sweep = 64 + self.cache.len() / 4;
        }
        self.inserts_until_sweep -= 1;
        self.cache.insert(id, value);
    }

    /// Inserts an entry or replaces it, which counts as a use of it.
    pub(crate) fn put(&mut self, id: CounterId, value: V) {
        let mut value = Some(value);
        self.update(id, |known| value.take().map(|value| *known = value));
        if let Some(value) = value {
            self.insert(id, value);
        }
    }

    fn put_all(&mut self) {
        let mut to_put = std::mem::take(&mut self.to_put);
        // These reads do not depend on each other, so the processor fetches their entries side by side.
        to_put.iter().for_each(|(id, _)| _ = std::hint::black_box(self.peek(*id)));
        to_put.drain(..).for_each(|(id, value)| self.put(id, value));
        self.to_put = to_put;
    }

    pub(crate) fn remove(&mut self, id: CounterId) {
        self.cache.remove(&id);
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

    fn sum(table: &Table<(u64, usize)>, of: impl Fn(&Shard<(u64, usize)>) -> u64) -> u64 {
        (0..SHARDS).map(|index| of(&table.lock_shard(index))).sum()
    }

    #[test]
    fn stale_entries_go_long_before_the_cap() {
        let clock = ManualClock::default();
        let table = Table::new(1 << 30, &clock.clone().into());
        for (now, id) in (0..).zip(ids(50_000)) {
            clock.set(std::time::Duration::from_millis(now));
            table.lock(id).insert(id, (now + 10, 0));
        }
        assert!(sum(&table, |shard| shard.cache.len() as u64) < 2000);
    }

    #[test]
    fn cap_holds_for_new_and_for_growing_entries() {
        let table = Table::new(1 << 20, &Clock::default());
        let ids = ids(50_000);
        for &id in &ids {
            table.lock(id).insert(id, (u64::MAX, 0));
        }
        assert!(sum(&table, |shard| shard.cache.weight()) <= 1 << 20);
        for &id in &ids {
            table.lock(id).update(id, |entry| entry.1 = 1000);
        }
        assert!(sum(&table, |shard| shard.cache.weight()) <= 1 << 20);
    }
}
