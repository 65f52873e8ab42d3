//! The blocks that this instance has seen or started. They have a table to themselves, so new keys cannot push them out.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{
    model::{Charge, Clock, CounterId, Interner, Key, Limit, Now},
    observe::Problems,
    store::table::{Expiring, Horizon, SHARDS, Table},
};

/// Redis's clock and ours each round down to a millisecond, and can run at slightly different rates.
const ROUNDING_MS: u64 = 3;

pub(super) struct Blocks {
    table: Table<Block>,
    limits: Mutex<Interner>,
    horizon: Horizon,
    may_have_pending: AtomicBool,
    searching: Mutex<()>,
    /// Numbers the checks against Redis, so that every block gets its turn.
    checks: AtomicU64,
    clock: Clock,
}

#[derive(Clone)]
pub(super) struct Block {
    limit: Limit,
    key: Key,
    heap_size: usize,
    /// By the steady clock.
    until: u64,
    pub(super) source: Source,
    last_check: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Redis had the block. `losses` is how often Redis had lost data by then, which shows whether it has lost data
    /// since. The block may end earlier than this instance believes, by up to the `round_trip_ms` of the answer.
    Redis { losses: u64, round_trip_ms: u64 },
    /// Redis does not have it yet.
    Pending,
}

impl Expiring for Block {
    fn is_stale(&self, now: Now) -> bool {
        now.steady >= self.until
    }

    fn heap_size(&self) -> usize {
        self.heap_size
    }

    fn is_a_copy(&self) -> bool {
        self.source != Source::Pending
    }
}

impl Block {
    /// A charge on the blocked counter.
    pub(super) fn charge(&self) -> Charge {
        Charge::new(&self.limit, &self.key)
    }

    pub(super) fn left(&self, clock: &Clock) -> u64 {
        self.until.saturating_sub(clock.steady_ms())
    }

    /// The time for which the block certainly still holds, unless it is lifted.
    pub(super) fn min_left(&self, clock: &Clock) -> u64 {
        self.earliest_end().saturating_sub(clock.steady_ms())
    }

    fn earliest_end(&self) -> u64 {
        let uncertainty = match self.source {
            Source::Redis { round_trip_ms, .. } => round_trip_ms + ROUNDING_MS,
            Source::Pending => ROUNDING_MS,
        };
        self.until.saturating_sub(uncertainty)
    }
}

impl Blocks {
    pub(super) fn new(bytes: usize, clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self {
            table: Table::reporting_evictions(bytes, clock, Some(problems.clone())),
            limits: Mutex::default(),
            horizon: Horizon::default(),
            may_have_pending: AtomicBool::new(false),
            searching: Mutex::default(),
            checks: AtomicU64::new(0),
            clock: clock.clone(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        !self.horizon.is_ahead(&self.clock)
    }

    pub(super) fn get(&self, counter: CounterId) -> Option<Block> {
        if self.is_empty() {
            return None;
        }
        self.table
            .lock(counter)
            .update(counter, |block| block.clone())
            .filter(|block| block.left(&self.clock) > 0)
    }

    /// Notes a block that holds `until` then. A block from Redis replaces the known one, unless the known one is longer. A
    /// longer block either has not been sent to Redis yet, or is checked later to see whether Redis has lost it.
    pub(super) fn set(&self, charge: &Charge, until: u64, source: Source) {
        self.horizon.extend(until);
        let mut shard = self.table.lock(charge.counter);
        let update = |known: &mut Block| {
            let stays = match source {
                Source::Pending => known.until >= until,
                Source::Redis { .. } => known.earliest_end() > until,
            };
            if !stays {
                (known.until, known.source) = (until, source);
            }
            // The block is checked against Redis under this limit. So it takes the newest one, as an old override's
            // limit would hide usage above its quota.
            if !known.limit.is_like(&charge.limit) {
                known.limit = self.limits.lock().intern(&charge.limit).0;
            }
        };
        if shard.update(charge.counter, update).is_none() {
            let (limit, heap_size) = self.limits.lock().intern(&charge.limit);
            shard.insert(
                charge.counter,
                Block { limit, key: charge.key.clone(), heap_size, until, source, last_check: 0 },
            );
        }
        if source == Source::Pending {
            self.may_have_pending.store(true, Relaxed);
        }
    }

    /// Marks a block that Redis has lost, so that it is sent again.
    pub(super) fn mark_pending(&self, counter: CounterId) {
        self.table.lock(counter).update(counter, |block| block.source = Source::Pending);
        self.may_have_pending.store(true, Relaxed);
    }

    /// Forgets a block. If the caller names the block that it has `seen`, a newer block on the same counter is kept.
    pub(super) fn remove(&self, counter: CounterId, seen: Option<&Block>) {
        let mut shard = self.table.lock(counter);
        if seen.is_none_or(|seen| {
            shard.peek(counter).is_some_and(|block| (block.until, block.source) == (seen.until, seen.source))
        }) {
            shard.remove(counter);
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.find(true).len()
    }

    /// The `max_count` blocks that were checked against Redis longest ago, either among the pending blocks or among
    /// the others.
    pub(super) fn next_to_check(&self, is_pending: bool, max_count: usize) -> Vec<Block> {
        let mut found = self.find(is_pending);
        found.sort_unstable();
        let check = self.checks.fetch_add(1, Relaxed) + 1;
        let take = |&(_, counter): &(u64, CounterId)| {
            self.table.lock(counter).update(counter, |block| {
                block.last_check = check;
                block.clone()
            })
        };
        found.iter().take(max_count).filter_map(take).collect()
    }

    fn find(&self, is_pending: bool) -> Vec<(u64, CounterId)> {
        // The lock keeps one search from clearing the flag while another trusts it.
        let _one_at_a_time = self.searching.lock();
        if self.is_empty() || is_pending && !self.may_have_pending.swap(false, Relaxed) {
            return Vec::new();
        }
        let now = self.clock.steady_ms();
        let mut found = Vec::new();
        for index in 0..SHARDS {
            let shard = self.table.lock_shard(index);
            let wanted = shard
                .iter()
                .filter(|(_, block)| block.until > now && (block.source == Source::Pending) == is_pending);
            found.extend(wanted.map(|(counter, block)| (block.last_check, counter)));
        }
        if is_pending && !found.is_empty() {
            self.may_have_pending.store(true, Relaxed);
        }
        found
    }
}
