//! The blocks that this instance has seen or started. They have a table to themselves, so new keys cannot push them out.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{
    model::{Charge, Clock, CounterId, Interner, Key, Limit, Now},
    observe::Problems,
    store::{
        AnswerTime,
        table::{Expiring, Horizon, Table},
    },
};

/// Redis's clock and ours each round down to a millisecond, and can run at slightly different rates.
const ROUNDING_MS: u64 = 3;
/// A block that is put back ends a little later than it would have, as the call takes time.
const SAME_END_MS: u64 = 100;
/// An unblock is added to the log after it is made, so a block that was sent this long before can still have undone it.
const LOG_DELAY_MS: u64 = 2000;

pub(super) struct Blocks {
    table: Table<Block>,
    limits: Mutex<Interner>,
    horizon: Horizon,
    /// Whether any block may be pending, or marked for a check.
    may_have_due: AtomicBool,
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
    /// When this instance learned of it or started it.
    since: u64,
    /// When this instance last sent it to Redis late, after an outage or a loss of data.
    sent_at: Option<u64>,
    /// How many of those calls may have run.
    sends: u32,
    pub(super) source: Source,
    /// Whether the local policy alone has started it, because the key was over its limit.
    is_breach: bool,
    /// Whether it is to be compared with Redis at once.
    needs_check: bool,
    last_check: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Redis had the block. `losses` is how often Redis had lost data by then, which shows whether it has lost data
    /// since. The block may end earlier than this instance believes, by up to the `round_trip_ms` of the answer.
    Redis { losses: u64, round_trip_ms: u64 },
    /// Redis does not have it yet.
    Pending,
    /// It was lifted, and is kept so that it can be lifted again if it comes back. That can happen if Redis has lost data
    /// more often than `losses`, or if this instance `may_have_undone` the lift by sending the block.
    Lifted { losses: u64, may_have_undone: bool },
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
        Charge::of(self.limit.clone(), self.key.clone())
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
            Source::Pending | Source::Lifted { .. } => ROUNDING_MS,
        };
        self.until.saturating_sub(uncertainty)
    }

    pub(super) fn is_lifted(&self) -> bool {
        matches!(self.source, Source::Lifted { .. })
    }

    fn is_due(&self) -> bool {
        self.needs_check || self.source == Source::Pending
    }

    fn ends_about(&self, until: u64, round_trip_ms: u64) -> bool {
        self.until.abs_diff(until) <= SAME_END_MS + round_trip_ms
    }
}

impl Blocks {
    pub(super) fn new(bytes: usize, clock: &Clock, problems: &Arc<Problems>) -> Self {
        Self {
            table: Table::reporting_evictions(bytes, clock, Some(problems.clone())),
            limits: Mutex::default(),
            horizon: Horizon::default(),
            may_have_due: AtomicBool::new(false),
            searching: Mutex::default(),
            checks: AtomicU64::new(0),
            clock: clock.clone(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        !self.horizon.is_ahead(&self.clock)
    }

    /// The block that holds for this counter, if there is one.
    pub(super) fn get(&self, counter: CounterId) -> Option<Block> {
        self.get_any(counter).filter(|block| !block.is_lifted())
    }

    /// The same, but also one that was lifted.
    pub(super) fn get_any(&self, counter: CounterId) -> Option<Block> {
        if self.is_empty() {
            return None;
        }
        self.table
            .lock(counter)
            .update(counter, |block| block.clone())
            .filter(|block| block.left(&self.clock) > 0)
    }

    /// Starts a block that Redis does not have yet, unless a longer one is known.
    pub(super) fn start(&self, charge: &Charge, ms: u64, is_breach: bool) {
        let now = self.clock.steady_ms();
        let until = now + ms;
        let is_breach = is_breach && self.get(charge.counter).is_none_or(|known| known.is_breach);
        self.set(charge, until, Source::Pending, now, |known| known.until >= until && !known.is_lifted());
        self.table.lock(charge.counter).update(charge.counter, |block| block.is_breach = is_breach);
        self.may_have_due.store(true, Relaxed);
    }

    /// Lifts a block that the local policy has started and Redis has not confirmed, and returns whether there was one.
    pub(super) fn lift_breach(&self, counter: CounterId, losses: u64) -> bool {
        let lift = |block: &mut Block| {
            let is_lifted = block.is_breach && block.source == Source::Pending;
            if is_lifted {
                block.needs_check = block.sent_at.is_some();
                block.source = Source::Lifted { losses, may_have_undone: block.sent_at.is_some() };
            }
            is_lifted
        };
        !self.is_empty() && self.table.lock(counter).update(counter, lift) == Some(true)
    }

    /// Has a known block compared with Redis, which may have lifted it.
    pub(super) fn check_soon(&self, counter: CounterId) {
        if self.get(counter).is_some() {
            self.table.lock(counter).update(counter, |block| block.needs_check = true);
            self.may_have_due.store(true, Relaxed);
        }
    }

    /// Notes a block that had `ms` left in Redis. It replaces the known one, unless the known one is longer. A longer block
    /// either has not been sent to Redis yet, or is checked later to see whether Redis has lost it.
    pub(super) fn note_answer(&self, charge: &Charge, ms: u64, time: AnswerTime, losses: u64) {
        let until = time.latest + ms;
        let round_trip_ms = time.latest.saturating_sub(time.earliest);
        let stays = |known: &mut Block| {
            let Source::Lifted { losses: earlier_losses, may_have_undone } = known.source else {
                return known.earliest_end() > until;
            };
            let has_come_back =
                (may_have_undone || losses > earlier_losses) && known.ends_about(until, round_trip_ms);
            if has_come_back {
                known.needs_check = true;
                self.may_have_due.store(true, Relaxed);
            }
            has_come_back
        };
        self.set(charge, until, Source::Redis { losses, round_trip_ms }, time.latest, stays);
    }

    /// Marks a block as being sent to Redis. It stays pending until Redis has answered.
    pub(super) fn mark_sent(&self, counter: CounterId) {
        self.table.lock(counter).update(counter, |block| {
            block.source = Source::Pending;
            block.sent_at = Some(self.clock.steady_ms());
            block.sends = block.sends.saturating_add(1);
        });
        self.may_have_due.store(true, Relaxed);
    }

    /// Notes that such a call has certainly not run, and so cannot have undone a lift.
    pub(super) fn mark_not_run(&self, counter: CounterId) {
        self.table.lock(counter).update(counter, |block| {
            block.sends = block.sends.saturating_sub(1);
            if block.sends == 0 {
                block.sent_at = None;
            }
        });
    }

    /// Notes that the block is lifted. `losses` is how often Redis has lost data so far.
    pub(super) fn lift(&self, counter: CounterId, losses: u64) {
        self.table.lock(counter).update(counter, |block| {
            block.source = Source::Lifted { losses, may_have_undone: false };
            block.needs_check = false;
        });
    }

    /// Does the same, unless a newer block has replaced the one that the caller has `seen`.
    pub(super) fn lift_if_unchanged(&self, seen: &Block, losses: u64) {
        let counter = seen.charge().counter;
        self.table.lock(counter).update(counter, |block| {
            if (block.until, block.source) == (seen.until, seen.source) {
                block.source = Source::Lifted { losses, may_have_undone: false };
            }
        });
    }

    /// Takes in a lift that another instance made at this `time`. If it ends a block, returns a charge on its counter.
    /// Redis is asked afterwards, in case the key was blocked again in the same moment.
    pub(super) fn note_lift(&self, counter: CounterId, time: AnswerTime, losses: u64) -> Option<Charge> {
        self.table.lock(counter).update(counter, |block| {
            let is_older = match block.source {
                Source::Redis { .. } => block.since <= time.latest,
                Source::Pending => block.since < time.earliest,
                Source::Lifted { .. } => false,
            };
            is_older.then(|| {
                let may_have_undone =
                    block.sent_at.is_some_and(|sent_at| sent_at + LOG_DELAY_MS >= time.earliest);
                block.source = Source::Lifted { losses, may_have_undone };
                block.needs_check = true;
                self.may_have_due.store(true, Relaxed);
                block.charge()
            })
        })?
    }

    /// Has every block compared with Redis, which has lost data.
    pub(super) fn check_all_soon(&self) {
        for (_, counter) in self.find(|_| true) {
            self.table.lock(counter).update(counter, |block| block.needs_check = true);
        }
        self.may_have_due.store(true, Relaxed);
    }

    /// Notes that a check has succeeded.
    pub(super) fn checked(&self, counter: CounterId) {
        self.table.lock(counter).update(counter, |block| block.needs_check = false);
    }

    pub(super) fn pending(&self) -> usize {
        let _one_at_a_time = self.searching.lock();
        if self.may_have_due.load(Relaxed) {
            self.find(|block| block.source == Source::Pending).len()
        } else {
            0
        }
    }

    /// Up to `max_count` of the blocks that are pending or marked for a check.
    pub(super) fn next_due(&self, max_count: usize) -> Vec<Block> {
        // The lock keeps one search from clearing the flag while another trusts it.
        let _one_at_a_time = self.searching.lock();
        if !self.may_have_due.swap(false, Relaxed) {
            return Vec::new();
        }
        let found = self.find(Block::is_due);
        self.may_have_due.fetch_or(!found.is_empty(), Relaxed);
        self.take_turns(found, max_count)
    }

    /// Up to `max_count` of the blocks that Redis had.
    pub(super) fn next_known(&self, max_count: usize) -> Vec<Block> {
        self.take_turns(self.find(|block| matches!(block.source, Source::Redis { .. })), max_count)
    }

    /// Picks the blocks that were checked against Redis longest ago.
    fn take_turns(&self, mut found: Vec<(u64, CounterId)>, max_count: usize) -> Vec<Block> {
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

    /// Notes a block that holds `until` then, unless the known one `stays`.
    fn set(
        &self,
        charge: &Charge,
        until: u64,
        source: Source,
        now: u64,
        stays: impl FnOnce(&mut Block) -> bool,
    ) {
        self.horizon.extend(until);
        let mut shard = self.table.lock(charge.counter);
        let update = |known: &mut Block| {
            if !stays(known) {
                if known.is_lifted() || source == Source::Pending || !known.ends_about(until, 0) {
                    known.since = now;
                    known.sent_at = None;
                    known.sends = 0;
                }
                known.until = until;
                known.source = source;
                known.is_breach = false;
            }
            // The block is checked against Redis under this limit. So it takes the newest one, as an old override's
            // limit would hide usage above its quota.
            if !known.limit.is_like(&charge.limit) {
                known.limit = self.limits.lock().intern(&charge.limit).0;
            }
        };
        if shard.update(charge.counter, update).is_none() {
            let (limit, heap_size) = self.limits.lock().intern(&charge.limit);
            let key = charge.key.clone();
            let block = Block {
                limit,
                key,
                heap_size,
                until,
                since: now,
                sent_at: None,
                sends: 0,
                source,
                is_breach: false,
                needs_check: false,
                last_check: 0,
            };
            shard.insert(charge.counter, block);
        }
    }

    /// The blocks that have not ended and are wanted, each with the number of its last check.
    fn find(&self, is_wanted: impl Fn(&Block) -> bool) -> Vec<(u64, CounterId)> {
        let mut found = Vec::new();
        let Some(now) = self.horizon.time_if_ahead(&self.clock) else { return found };
        for index in 0..self.table.shard_count() {
            let shard = self.table.lock_shard(index);
            let wanted = shard.iter().filter(|(_, block)| block.until > now && is_wanted(block));
            found.extend(wanted.map(|(counter, block)| (block.last_check, counter)));
        }
        found
    }
}
