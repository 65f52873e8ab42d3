//! One shard of a table: its entries, and which of them go when it is full.
//!
//! With many keys, most of a lookup's time is a wait for main memory. So the entries lie in the hash table itself, and a
//! lookup waits once. A general cache crate keeps them in linked lists beside its index, and waits three times.

use std::sync::Arc;

use hashbrown::HashTable;

use super::Expiring;
use crate::{
    model::{Clock, CounterId},
    observe::{Problems, Reason},
};

/// An entry that has been used again this often survives as many searches for an entry to evict.
const MAX_REUSES: u8 = 3;
/// Entries that were used only once keep one part in this many. Otherwise a new key would go before its second request.
const SHARE_OF_NEW_KEYS: usize = 32;

pub(crate) struct Shard<V> {
    entries: HashTable<Entry<V>>,
    /// How many entries have not been used since they were inserted.
    used_once: usize,
    bytes: usize,
    max_bytes: usize,
    inserts_until_sweep: usize,
    clock: Clock,
    /// Where to report an entry that is evicted while it still matters.
    problems: Option<Arc<Problems>>,
}

struct Entry<V> {
    id: CounterId,
    reuses: u8,
    value: V,
}

impl<V: Expiring> Entry<V> {
    fn bytes(&self) -> usize {
        Shard::<V>::ENTRY_BYTES + self.value.heap_size()
    }
}

impl<V: Expiring> Shard<V> {
    /// What an entry counts for, apart from its heap. That includes its part of the hash table's empty buckets, which
    /// are a quarter of a full shard, and of the hash table's own control bytes.
    pub(super) const ENTRY_BYTES: usize = size_of::<Entry<V>>() * 4 / 3 + 8;

    pub(super) fn new(max_bytes: usize, clock: Clock, problems: Option<Arc<Problems>>) -> Self {
        let entries = HashTable::new();
        Self { entries, used_once: 0, bytes: 0, max_bytes, inserts_until_sweep: 0, clock, problems }
    }

    /// Reads an entry without counting that as a use of it.
    pub(crate) fn peek(&self, id: CounterId) -> Option<&V> {
        self.entries.find(id.table_hash(), |entry| entry.id == id).map(|entry| &entry.value)
    }

    #[inline]
    pub(crate) fn update<R>(&mut self, id: CounterId, change: impl FnOnce(&mut V) -> R) -> Option<R> {
        let entry = self.entries.find_mut(id.table_hash(), |entry| entry.id == id)?;
        self.used_once -= usize::from(entry.reuses == 0);
        entry.reuses = MAX_REUSES.min(entry.reuses + 1);
        self.bytes -= entry.bytes();
        let result = change(&mut entry.value);
        self.bytes += entry.bytes();
        if self.bytes > self.max_bytes {
            self.make_room(0, id);
        }
        Some(result)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (CounterId, &V)> {
        self.entries.iter().map(|entry| (entry.id, &entry.value))
    }

    pub(crate) fn insert(&mut self, id: CounterId, value: V) {
        self.remove(id);
        // Stale entries are swept out after a quarter as many inserts as there are entries. That needs no
        // task, and costs each insert about four looks at an entry.
        if self.inserts_until_sweep == 0 {
            self.sweep();
            self.inserts_until_sweep = 64 + self.entries.len() / 4;
        }
        self.inserts_until_sweep -= 1;

        let entry = Entry { id, reuses: 0, value };
        if entry.bytes() > self.max_bytes {
            return self.report_eviction(&entry.value);
        }
        self.make_room(entry.bytes(), id);
        if self.entries.len() == self.entries.capacity() {
            self.rebuild();
        }
        self.bytes += entry.bytes();
        self.used_once += 1;
        self.entries.insert_unique(id.table_hash(), entry, |entry| entry.id.table_hash());
    }

    /// Inserts an entry or replaces it, which counts as a use of it.
    pub(crate) fn put(&mut self, id: CounterId, value: V) {
        let mut value = Some(value);
        self.update(id, |known| value.take().map(|value| *known = value));
        if let Some(value) = value {
            self.insert(id, value);
        }
    }

    pub(crate) fn remove(&mut self, id: CounterId) {
        self.take(id);
    }

    fn take(&mut self, id: CounterId) -> Option<V> {
        let found = self.entries.find_entry(id.table_hash(), |entry| entry.id == id).ok()?;
        let (entry, _) = found.remove();
        self.bytes -= entry.bytes();
        self.used_once -= usize::from(entry.reuses == 0);
        Some(entry.value)
    }

    fn sweep(&mut self) {
        let now = self.clock.now();
        for entry in self.entries.extract_if(|entry| entry.value.is_stale(now)) {
            self.bytes -= entry.bytes();
            self.used_once -= usize::from(entry.reuses == 0);
        }
    }

    /// Moves the entries to a hash table with room for more. Left to itself, the hash table would double when removed
    /// entries have used up its room, and so pass the cap.
    fn rebuild(&mut self) {
        let max_entries = self.max_bytes / Self::ENTRY_BYTES;
        let capacity = max_entries.min(2 * self.entries.len() + 1);
        for entry in std::mem::replace(&mut self.entries, HashTable::with_capacity(capacity)) {
            self.entries.insert_unique(entry.id.table_hash(), entry, |entry| entry.id.table_hash());
        }
    }

    /// Evicts entries until these many `bytes` more fit. The `cause` of it gives each search a random start.
    #[cold]
    fn make_room(&mut self, bytes: usize, cause: CounterId) {
        while self.bytes + bytes > self.max_bytes
            && let Some(victim) = self.victim(cause.table_hash() as usize % self.entries.num_buckets())
            && let Some(value) = self.take(victim)
        {
            self.report_eviction(&value);
        }
    }

    /// The next entry after the bucket `start` that was used only once. If there are too few of those, the search
    /// takes one reuse from each entry that it passes, until it comes to one that has none to spare.
    fn victim(&mut self, start: usize) -> Option<CounterId> {
        let has_many_new_keys = self.used_once > self.entries.len() / SHARE_OF_NEW_KEYS;
        let buckets = self.entries.num_buckets();
        for step in 0..buckets * usize::from(MAX_REUSES) {
            let Some(entry) = self.entries.get_bucket_mut((start + step) % buckets) else { continue };
            match (entry.reuses, has_many_new_keys) {
                (0, true) | (1, false) => return Some(entry.id),
                (0, false) | (_, true) => {}
                (_, false) => entry.reuses -= 1,
            }
        }
        None
    }

    fn report_eviction(&self, value: &V) {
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

    /// What the shard has really taken from the allocator.
    #[cfg(test)]
    pub(super) fn allocated_bytes(&self) -> usize {
        self.entries.allocation_size() + self.iter().map(|(_, value)| value.heap_size()).sum::<usize>()
    }
}
