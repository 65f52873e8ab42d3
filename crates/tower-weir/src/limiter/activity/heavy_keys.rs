//! Counts refusals by key in bounded memory, and keeps the keys that are refused most.
//!
//! This is Space-Saving (Metwally, Agrawal and El Abbadi, 2005), except that a full table evicts its lighter half at once,
//! so that a refusal takes constant time on average and needs no ordered structure.

use foldhash::HashMap;

use crate::model::{Charge, CounterId, Key, Limit};

const CAPACITY: usize = 3500;

#[derive(Default)]
pub(super) struct HeavyKeys {
    entries: HashMap<CounterId, Entry>,
    /// The highest estimate that has been evicted. A key that is not in the table cannot have had more refusals.
    evicted: u64,
}

struct Entry {
    limit: Limit,
    key: Key,
    /// The refusals since the key entered the table. Only these are published, as only these are certain.
    count: u64,
    /// How many it may have had before that.
    error: u64,
}

impl Entry {
    fn estimate(&self) -> u64 {
        self.count + self.error
    }
}

impl HeavyKeys {
    /// Counts a refusal. Under a fair limit it is the tenant's, and not the pool's.
    pub(super) fn add(&mut self, charge: &Charge) {
        let id = charge.asker();
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.count += 1;
            return;
        }
        if self.entries.len() >= CAPACITY {
            self.evict_lighter_half();
        }
        let key = charge.tenant.as_ref().map_or(&charge.key, |tenant| &tenant.key).clone();
        self.entries.insert(id, Entry { limit: charge.limit.clone(), key, count: 1, error: self.evicted });
    }

    /// Each key, with the refusals that it has certainly had.
    pub(super) fn into_counts(self) -> impl Iterator<Item = (Limit, Key, u64)> {
        self.entries.into_values().map(|entry| (entry.limit, entry.key, entry.count))
    }

    #[cold]
    fn evict_lighter_half(&mut self) {
        let mut estimates = Vec::from_iter(self.entries.values().map(Entry::estimate));
        let (_, &mut median, _) = estimates.select_nth_unstable(CAPACITY / 2);
        self.entries.retain(|_, entry| entry.estimate() > median);
        self.evicted = median;
    }
}
