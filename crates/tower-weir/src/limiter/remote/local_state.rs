//! What this instance knows about each key without Redis: its last known state, its block and its pending usage.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    adjustment::Adjustment,
    backlog::{Backlog, Full, Id},
    blocks::{Blocks, Source},
    last_known::{LastKnown, Need},
};
use crate::{
    algorithm::{Counter, History, Reading},
    model::{Charge, Clock, FailurePolicy, Kind, Made, StoreError},
    observe::{Problems, metrics},
    store::{Answer, AnswerTime, Detail, Listener, Operation, Part, memory::MemoryStore, table::Horizon},
};

pub(crate) struct LocalState {
    pub(crate) last_known: LastKnown,
    pub(super) blocks: Blocks,
    backlog: Mutex<Backlog>,
    /// The backlog's length, and how many of its entries are not in flight. Requests need not lock it while these are 0.
    backlog_len: AtomicUsize,
    backlog_waiting: AtomicUsize,
    /// How often Redis has been seen to lose data.
    pub(super) losses: AtomicU64,
    /// The local policy counts every quota here that is not a long window.
    memory: Arc<MemoryStore>,
    /// Until this time, such a quota may have a remembered denial or a local count, which an answer from Redis must
    /// replace.
    local_counts: Horizon,
    default_policy: FailurePolicy,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
}

/// Where the units of a long window went that the local policy has admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recorded {
    InBacklog,
    /// They count in this instance alone. Either Redis may have them already, or the backlog had no room.
    Unsent,
}

impl Listener for LocalState {
    fn on_answer(&self, operation: Operation, parts: &[Part], answer: &Answer, time: AnswerTime) {
        match operation {
            Operation::Reset => parts.iter().for_each(|part| self.forget(&part.charge)),
            Operation::Restart | Operation::Unblock => {
                parts.iter().for_each(|part| self.unblock(&part.charge))
            }
            Operation::Spent(_) => return,
            _ => {}
        }
        let is_denial = matches!(operation, Operation::Charge | Operation::Deny) && !answer.admitted;
        for (Part { charge, detail }, reading) in parts.iter().zip(&answer.readings) {
            if reading.blocked > 0 {
                self.note_block(charge, reading.blocked, time);
            }
            // A slot can be freed at any moment, on any instance, so nothing else is remembered of slots.
            if charge.quota().is_concurrent() {
                continue;
            }
            if let Detail::Adjustment { serial } = *detail {
                self.confirm_adjustment((charge.counter, serial), charge, reading);
            } else if charge.quota().is_long_window() {
                self.note_usage(charge, reading, answer.admitted);
            }
            if !charge.quota().is_long_window() {
                self.note_rate(charge, reading, answer.admitted, is_denial, time);
            }
            if is_denial {
                self.last_known.start_repeat(charge, reading, time);
            } else if operation != Operation::Peek {
                self.last_known.end_repeat(charge);
            }
        }
    }
}

/// Takes in Redis's answers.
impl LocalState {
    fn confirm_adjustment(&self, id: Id, charge: &Charge, reading: &Reading) {
        // The units move from the backlog to the last known state under the lock, so that every decision counts them
        // exactly once.
        let adjustment = self.with_backlog(|backlog| {
            if charge.quota().is_long_window() {
                self.note_usage(charge, reading, false);
            }
            self.last_known.end_repeat(charge);
            let adjustment = backlog.finish(id)?;
            if charge.quota().is_billing_period() && adjustment.units > 0 {
                backlog.note_arrival(charge, reading.refund_tag);
            }
            Some(adjustment)
        });
        if let Some(waiter) = adjustment.and_then(|adjustment| adjustment.waiter) {
            let _ = waiter.send(Ok(*reading));
        }
    }

    fn note_usage(&self, charge: &Charge, reading: &Reading, is_admitted: bool) {
        let quota = charge.quota();
        let used = match quota.kind() {
            Kind::Rate(_) if is_admitted => quota.burst().saturating_sub(reading.remaining),
            Kind::Rate(_) | Kind::BillingPeriod { .. } | Kind::Slots => reading.used,
        };
        if self.may_decide_locally(charge) {
            self.last_known.set_usage(charge, reading, used);
        }
    }

    fn note_rate(
        &self,
        charge: &Charge,
        reading: &Reading,
        is_admitted: bool,
        is_denial: bool,
        time: AnswerTime,
    ) {
        if is_denial && reading.blocked == 0 && (1..Reading::NEVER).contains(&reading.retry) {
            if self.may_decide_locally(charge) {
                self.local_counts.extend(self.last_known.set_denial(charge, reading, time));
            }
        } else if self.local_counts.is_ahead(&self.clock) {
            let taken = if is_admitted { charge.cost } else { 0 };
            self.last_known.end_denial(charge, reading.remaining + taken);
            // Only a write shows that Redis counts again. A full Redis still answers reads, so a client could otherwise
            // clear its local count with each read.
            if taken > 0 {
                self.memory.run_one(Operation::Reset, charge);
            }
        }
    }

    /// Remembers a block that had `ms` left in Redis.
    pub(super) fn note_block(&self, charge: &Charge, ms: u64, time: AnswerTime) {
        let round_trip_ms = time.latest.saturating_sub(time.earliest);
        self.blocks.set(charge, time.latest + ms, Source::Redis { losses: self.losses(), round_trip_ms });
    }

    fn may_decide_locally(&self, charge: &Charge) -> bool {
        charge.limit.failure_policy().unwrap_or(self.default_policy) != FailurePolicy::Closed
    }
}

impl LocalState {
    pub(crate) fn new(
        bytes: usize,
        memory: Arc<MemoryStore>,
        default_policy: FailurePolicy,
        clock: Clock,
        problems: Arc<Problems>,
    ) -> Self {
        Self {
            last_known: LastKnown::new(bytes * 5 / 14, &clock),
            blocks: Blocks::new(bytes * 3 / 14, &clock, &problems),
            backlog: Mutex::new(Backlog::new(bytes * 6 / 14)),
            backlog_len: AtomicUsize::new(0),
            backlog_waiting: AtomicUsize::new(0),
            losses: AtomicU64::new(0),
            memory,
            local_counts: Horizon::default(),
            default_policy,
            clock,
            problems,
        }
    }

    /// Whether any request could be denied without a call just now.
    #[inline]
    pub(crate) fn may_repeat_denials(&self) -> bool {
        self.last_known.time_if_repeating().is_some()
    }

    /// The readings of a request that Redis has just denied, if it would still do so.
    pub(crate) fn repeat_denial<'a>(
        &self,
        mut charges: impl Iterator<Item = &'a Charge> + Clone,
        need: Need,
    ) -> Option<SmallVec<[Option<Reading>; 1]>> {
        let now = self.last_known.time_if_repeating()?;
        let readings = self.last_known.repeat_denial(charges.clone(), need, now)?;
        (!charges.any(|charge| self.is_being_adjusted(charge))).then_some(readings)
    }

    /// Does the same for a request with one charge.
    #[inline]
    pub(crate) fn repeat_lone_denial(&self, charge: &Charge) -> Option<Reading> {
        let now = self.last_known.time_if_repeating()?;
        self.last_known.repeat_lone_denial(charge, now).filter(|_| !self.is_being_adjusted(charge))
    }

    /// The reading for a key that is blocked, or that Redis has denied and would still deny.
    pub(crate) fn refusal(&self, charge: &Charge) -> Option<Reading> {
        let reading = match self.blocked_for(charge) {
            0 => self.last_known.denial(charge)?,
            blocked => Reading::default().blocked_for(blocked),
        };
        let retry = if charge.quota().could_fit(charge.cost) { reading.retry } else { Reading::NEVER };
        Some(Reading { retry, ..reading })
    }

    /// Notes that the local policy counts this charge in memory.
    pub(crate) fn counts_in_memory(&self, charge: &Charge) {
        let quota = charge.quota();
        let lasts = quota.counts_for_ms().saturating_add(quota.period_ms()).max(charge.limit.block_ms());
        self.local_counts.extend(self.clock.steady_ms().saturating_add(lasts));
    }

    /// Decides a long window's charge. `local_part` returns this instance's part of what Redis had left. An admitted
    /// charge joins the backlog unless it `is_in_doubt`. A denied charge is recorded nowhere.
    pub(crate) fn charge_long_window(
        &self,
        charge: &Charge,
        local_part: impl Fn(u64) -> u64,
        is_in_doubt: bool,
    ) -> (Option<Recorded>, Reading) {
        let now = self.clock.wall_ms();
        let bounds = &charge.limit.bounds();
        self.with_backlog(|backlog| {
            let (mut counter, left) = self.long_window(backlog, charge, now);
            // The other instances' parts of what is left cannot be spent here.
            let withheld = left - local_part(left);
            let here = |reading: Reading| Reading {
                remaining: reading.remaining.saturating_sub(withheld),
                ..reading
            };
            if !counter.fits(now, bounds, charge.cost + withheld) {
                let retry = counter.peek(now, bounds, charge.cost).retry;
                if bounds.block_ms > 0 && self.blocked_for(charge) == 0 && retry != Reading::NEVER {
                    counter.block(now, bounds, bounds.block_ms);
                    self.start_block(charge, bounds.block_ms);
                }
                let reading = here(counter.peek(now, bounds, charge.cost));
                // If only this instance's part is used up, the client must wait for the next window all the same.
                let min_retry = if retry == 0 { bounds.quota.window(now).end - now } else { 0 };
                return (None, Reading { retry: reading.retry.max(min_retry), ..reading });
            }
            let recorded = if is_in_doubt {
                self.last_known.add_unsent(charge, charge.cost as i64);
                Recorded::Unsent
            } else {
                let usage = charge.clone().made(None);
                self.add_to(backlog, charge, Adjustment::new(Operation::Force, &usage, now))
            };
            // Other instances may cross the same threshold of the quota meanwhile, so `crossed` stays false.
            (Some(recorded), here(Reading { taken: 0, ..counter.admit(now, bounds, charge.cost) }))
        })
    }

    /// Reads a long window's counter as this instance knows it.
    pub(crate) fn peek_long_window(&self, charge: &Charge) -> Reading {
        let now = self.clock.wall_ms();
        let (counter, _) = self.with_backlog(|backlog| self.long_window(backlog, charge, now));
        counter.peek(now, &charge.limit.bounds(), 0)
    }

    /// Adds a forced charge or a refund of a long window to the backlog, without trying Redis first.
    pub(crate) fn add_pending(&self, operation: Operation, charge: &Charge) {
        let adjustment = Adjustment::new(operation, charge, self.clock.wall_ms());
        self.with_backlog(|backlog| self.add_to(backlog, charge, adjustment));
    }

    /// The time at which Redis has the units that the local policy admitted at this `time`.
    pub(crate) fn time_in_redis(&self, charge: &Charge, time: u64) -> u64 {
        self.with_backlog(|backlog| backlog.time_in_redis(charge.counter, time))
    }

    /// Counts units of a long window in this instance alone, until Redis next answers.
    pub(crate) fn count_unsent(&self, charge: &Charge, units: i64) {
        self.last_known.add_unsent(charge, units);
    }

    /// Blocks the key on this instance, and marks the block to be sent to Redis.
    pub(crate) fn start_block(&self, charge: &Charge, ms: u64) {
        self.blocks.set(charge, self.clock.steady_ms() + ms, Source::Pending);
    }

    /// Forgets all about a counter that is reset.
    pub(crate) fn forget(&self, charge: &Charge) {
        self.blocks.remove(charge.counter, None);
        self.last_known.forget(charge);
        self.with_backlog(|backlog| backlog.clear(charge.counter));
        self.forget_local_count(charge);
    }

    /// Forgets a billing period's block and usage, but not its spent credits.
    pub(crate) fn restart(&self, charge: &Charge) {
        self.unblock(charge);
        self.with_backlog(|backlog| backlog.restart(charge.counter));
        let credits_spent = self.last_known.usage(charge, self.clock.wall_ms()).in_redis.credits_spent;
        self.last_known.set_usage(charge, &Reading { credits_spent, ..Reading::default() }, 0);
        self.forget_local_count(charge);
    }

    pub(crate) fn unblock(&self, charge: &Charge) {
        self.blocks.remove(charge.counter, None);
        self.last_known.end_repeat(charge);
        self.memory.run_one(Operation::Unblock, charge);
    }

    /// Forgets the key's denial, and what the local policy has counted in memory.
    pub(super) fn forget_local_count(&self, charge: &Charge) {
        self.last_known.end_denial(charge, u64::MAX);
        self.memory.run_one(Operation::Reset, charge);
    }

    /// How often Redis has been seen to lose data.
    pub(crate) fn losses(&self) -> u64 {
        self.losses.load(Relaxed)
    }

    /// How many adjustments and blocks have not reached Redis yet.
    pub(crate) fn pending(&self) -> usize {
        self.backlog_len.load(Relaxed) + self.blocks.pending()
    }

    #[inline]
    pub(super) fn has_waiting_adjustments(&self) -> bool {
        self.backlog_waiting.load(Relaxed) > 0
    }

    pub(super) fn with_backlog<T>(&self, change: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = self.backlog.lock();
        let was_postponed = backlog.postponed();
        let result = change(&mut backlog);
        self.backlog_len.store(backlog.len(), Relaxed);
        self.backlog_waiting.store(backlog.waiting(), Relaxed);
        if backlog.postponed() != was_postponed {
            metrics::backlog(backlog.postponed() as f64 - was_postponed as f64);
        }
        result
    }

    /// Returns the counter as it will be once Redis has this instance's pending usage, and the units that Redis last
    /// had available.
    fn long_window(&self, backlog: &Backlog, charge: &Charge, now: u64) -> (Counter, u64) {
        let bounds = &charge.limit.bounds();
        let last_known = self.last_known.usage(charge, now);
        let quota = &bounds.quota;
        let since = last_known.since.min(now);
        let mut history = History::with(last_known.in_redis, since);
        let left = history.balance(now, quota).available(quota);
        history.record(now, quota, last_known.unsent, Some(Made::at(since)));
        for Adjustment { limit, units, made, .. } in backlog.counting(charge.counter) {
            let apply = if *units > 0 { History::record } else { History::give_back };
            apply(&mut history, now, &limit.quota(), units.unsigned_abs(), Some(*made));
        }
        let mut counter = Counter::with(history);
        counter.block(now, bounds, self.blocked_for(charge));
        (counter, left)
    }

    fn add_to(&self, backlog: &mut Backlog, charge: &Charge, adjustment: Adjustment) -> Recorded {
        let Err(full) = backlog.add(charge.counter, adjustment) else { return Recorded::InBacklog };
        self.report_full(full);
        Recorded::Unsent
    }

    /// Whether Redis is about to get a change to the counter, which could end a denial.
    #[inline]
    fn is_being_adjusted(&self, charge: &Charge) -> bool {
        self.backlog_len.load(Relaxed) > 0 && self.backlog.lock().has(charge.counter)
    }

    fn blocked_for(&self, charge: &Charge) -> u64 {
        self.blocks.get(charge.counter).map_or(0, |block| block.left(&self.clock))
    }
}

/// Every way in which an adjustment is given up.
impl LocalState {
    pub(super) fn report_full(&self, Full(adjustment): Full) {
        self.report_lost(&adjustment, "the backlog is full; raise `LimiterBuilder::max_memory`");
    }

    /// Gives up an adjustment whose call has failed with this `error`, or was dropped.
    pub(super) fn give_up_in_flight(&self, id: Id, error: Option<&StoreError>, cause: impl Display) {
        // The loss is counted under the lock, so a flush does not end before it.
        self.with_backlog(|backlog| {
            let Some(mut adjustment) = backlog.finish(id) else { return };
            self.report_lost(&adjustment, cause);
            adjustment.postpone(error);
        });
    }

    /// Drops an adjustment whose units no longer count.
    pub(super) fn drop_expired(&self, id: Id) {
        self.with_backlog(|backlog| {
            // Nobody will ask for the count of a long window that has ended, so that is no loss.
            let lost = backlog.finish(id).filter(|adjustment| !adjustment.limit.quota().is_long_window());
            lost.inspect(|adjustment| self.report_lost(adjustment, "its window ended first"));
        });
    }

    /// Empties the backlog into the log, so that an operator can correct the invoices by hand.
    pub(crate) fn give_up(&self) {
        for adjustment in self.with_backlog(Backlog::drain) {
            self.report_lost(
                &adjustment,
                "the limiter ended first; call `Limiter::flush` before the process exits",
            );
            let Adjustment { limit, key, units, made, .. } = adjustment;
            if limit.quota().is_long_window() {
                let window_start_ms = limit.quota().window(made.first).start;
                tracing::warn!(limit = limit.name(), %key, window_start_ms, units, "this usage has not reached Redis");
            }
        }
    }

    fn report_lost(&self, adjustment: &Adjustment, cause: impl Display) {
        let quota = adjustment.limit.quota();
        // The units still count in this instance, until Redis next answers.
        if adjustment.units > 0
            && quota.is_long_window()
            && self.clock.wall_ms() < quota.window(adjustment.made.first).end
        {
            self.last_known.add_unsent(&adjustment.to_call().1, adjustment.units);
        }
        self.problems.settlement_lost(&adjustment.limit, &adjustment.key, cause);
    }
}

impl Drop for LocalState {
    fn drop(&mut self) {
        self.give_up();
    }
}
