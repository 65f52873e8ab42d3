//! What this instance knows about each key without Redis: its last known state, its block and its pending usage.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    backlog::{Backlog, Change},
    blocks::{Blocks, Horizon, Source},
    last_known::LastKnown,
};
use crate::{
    algorithm::{Counter, History, Reading},
    limiter::account::Account,
    model::{Charge, Clock, FailurePolicy, Made},
    observe::{Problems, metrics},
    store::{Answer, Listener, Operation, memory::MemoryStore},
};

const FULL: &str = "the backlog is full; raise `LimiterBuilder::max_memory`";

pub(crate) struct LocalState {
    pub(super) last_known: LastKnown,
    pub(super) blocks: Blocks,
    backlog: Mutex<Backlog>,
    /// The backlog's length, so that requests need not lock it while it is empty.
    backlog_len: AtomicUsize,
    /// How often Redis has been seen to lose data.
    pub(super) losses: AtomicU64,
    /// The local policy counts every quota here that is not a long window.
    memory: Arc<MemoryStore>,
    /// Until this time, a short quota may have a remembered denial or a local count, which an answer from Redis must
    /// replace.
    short: Horizon,
    default_policy: FailurePolicy,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
}

impl Listener for LocalState {
    fn on_answer(&self, operation: Operation, charges: &[Charge], answer: &Answer, round_trip: Duration) {
        match operation {
            Operation::Reset => charges.iter().for_each(|charge| self.forget(charge)),
            Operation::Restart | Operation::Unblock => charges.iter().for_each(|charge| self.unblock(charge)),
            Operation::Spent(_) => return,
            _ => {}
        }
        for (charge, reading) in charges.iter().zip(&answer.readings) {
            let quota = charge.quota();
            if reading.blocked > 0 {
                self.note_block(charge, reading.blocked, round_trip);
            }
            if let Operation::CatchUp { serial, is_refund } = operation {
                // The units move from the backlog to the last known state under the lock, so that every decision
                // counts them exactly once.
                self.with_backlog(|backlog| {
                    self.last_known.set_usage(charge, reading, reading.used);
                    backlog.finish(charge, serial, false);
                    if quota.is_billing_period() && !is_refund {
                        backlog.note_arrival(charge, reading.mark);
                    }
                });
            } else if charge.limit.failure_policy().unwrap_or(self.default_policy) == FailurePolicy::Closed {
                // The closed policy never decides locally, so it needs no last known state.
                continue;
            } else if quota.is_long_window() {
                let used = if answer.admitted && !quota.is_billing_period() {
                    quota.burst().saturating_sub(reading.remaining)
                } else {
                    reading.used
                };
                self.last_known.set_usage(charge, reading, used);
            } else if matches!(operation, Operation::Charge | Operation::Deny)
                && reading.blocked == 0
                && !quota.is_concurrent()
                && (1..Reading::NEVER).contains(&reading.retry)
            {
                self.short.extend(self.last_known.set_denial(charge, reading));
                continue;
            }
            if self.short.is_ahead(&self.clock) && !quota.is_concurrent() {
                self.last_known
                    .end_denial(charge, reading.remaining + if answer.admitted { charge.cost } else { 0 });
                // Only a write shows that Redis counts again. A full Redis still answers reads, so a client could
                // otherwise clear its local count with each read.
                if answer.admitted && charge.cost > 0 {
                    self.memory.run_one(Operation::Reset, charge);
                }
            }
        }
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
        let (backlog_len, losses, short) = Default::default();
        Self {
            last_known: LastKnown::new(bytes * 5 / 14, &clock),
            blocks: Blocks::new(bytes * 3 / 14, &clock, &problems),
            backlog: Mutex::new(Backlog::new(bytes * 6 / 14)),
            backlog_len,
            losses,
            memory,
            short,
            default_policy,
            clock,
            problems,
        }
    }

    /// The reading for a key that is blocked, or that Redis has denied and would still deny.
    pub(crate) fn refusal(&self, charge: &Charge) -> Option<Reading> {
        let reading = match self.blocked_for(charge) {
            0 => self.last_known.denial(charge)?,
            blocked => Reading::default().blocked_for(blocked),
        };
        Some(if charge.quota().could_fit(charge.cost) {
            reading
        } else {
            Reading { retry: Reading::NEVER, ..reading }
        })
    }

    /// Notes that the local policy counts this charge in memory.
    pub(crate) fn counts_in_memory(&self, charge: &Charge) {
        let quota = charge.quota();
        let periods = quota.burst().div_ceil(quota.limit().max(1)).saturating_add(1);
        let lasts = periods.saturating_mul(quota.period_ms()).max(charge.limit.block_ms());
        self.short.extend(self.clock.steady_ms().saturating_add(lasts));
    }

    /// Decides a long window's charge. `local_part` returns this instance's part of what Redis had left. An admitted
    /// charge joins the backlog unless it `is_in_doubt`. The account is `None` if the charge is denied.
    pub(crate) fn charge_long(
        &self,
        charge: &Charge,
        local_part: impl Fn(u64) -> u64,
        is_in_doubt: bool,
    ) -> (Option<Account>, Reading) {
        let now = self.clock.wall_ms();
        let bounds = &charge.limit.bounds();
        self.with_backlog(|backlog| {
            let (mut counter, left) = self.long_counter(backlog, charge, now);
            // The other instances' parts of what is left cannot be spent here.
            let withheld = left - local_part(left);
            let here = |reading: Reading| Reading {
                remaining: reading.remaining.saturating_sub(withheld),
                ..reading
            };
            if !counter.fits(now, bounds, charge.cost + withheld) {
                let retry = counter.peek(now, bounds, charge.cost).retry;
                let window_left = bounds.quota.window(now).end - now;
                let blocked = self.blocked_for(charge);
                if bounds.block_ms > 0 && blocked == 0 && retry != Reading::NEVER {
                    counter.block(now, bounds, bounds.block_ms);
                    self.start_block(charge, bounds.block_ms);
                }
                let reading = here(counter.peek(now, bounds, charge.cost));
                let least = if retry == 0 { window_left } else { 0 };
                return (None, Reading { retry: reading.retry.max(least), ..reading });
            }
            let account = if is_in_doubt {
                self.last_known.add_unsent(charge, charge.cost as i64);
                Account::InDoubt
            } else {
                self.add_to(backlog, charge, Made::at(now), Change::Units(charge.cost as i64))
            };
            // Other instances may cross the same threshold of the quota meanwhile, so `crossed` stays false.
            (Some(account), here(Reading { taken: 0, ..counter.admit(now, bounds, charge.cost) }))
        })
    }

    /// Reads a long window's counter as this instance knows it.
    pub(crate) fn peek_long(&self, charge: &Charge) -> Reading {
        let now = self.clock.wall_ms();
        self.with_backlog(|backlog| {
            self.long_counter(backlog, charge, now).0.peek(now, &charge.limit.bounds(), 0)
        })
    }

    /// Returns the counter as it will be once Redis has this instance's pending usage, and the units that Redis last
    /// had available.
    fn long_counter(&self, backlog: &Backlog, charge: &Charge, now: u64) -> (Counter, u64) {
        let bounds = &charge.limit.bounds();
        let last_known = self.last_known.usage(charge, now);
        let quota = &bounds.quota;
        let since = last_known.since.min(now);
        let mut history = History::with(last_known.in_redis, since);
        let left = history.balance(now, quota).available(quota);
        history.record(now, quota, last_known.unsent, Some(Made::at(since)));
        for (quota, units, made) in backlog.adjustments(charge.counter) {
            match units {
                1.. => history.record(now, &quota, units as u64, Some(made)),
                0 => {}
                _ => history.give_back(now, &quota, units.unsigned_abs(), Some(made)),
            }
        }
        let mut counter = Counter::with(history);
        counter.block(now, bounds, self.blocked_for(charge));
        (counter, left)
    }

    /// Adds a forced charge or a refund of a long window to the backlog. It is dated at `time`, unless the charge has
    /// its own time.
    pub(crate) fn add_pending(&self, operation: Operation, charge: &Charge, time: u64) {
        let made = operation.made(charge).unwrap_or(Made::at(time));
        let units = charge.cost as i64;
        let change = match operation {
            Operation::Refund { mark: Reading::LATEST } => Change::DownToZero(units),
            Operation::Refund { .. } => Change::Units(-units),
            _ => Change::Units(units),
        };
        self.with_backlog(|backlog| self.add_to(backlog, charge, made, change));
    }

    /// The time at which Redis has the units that the local policy admitted at this `time`.
    pub(crate) fn time_in_redis(&self, charge: &Charge, time: u64) -> u64 {
        self.with_backlog(|backlog| backlog.time_in_redis(charge.counter, time))
    }

    /// Counts units of a long window in this instance alone, until Redis next answers.
    pub(crate) fn count_unsent(&self, charge: &Charge, units: i64) {
        self.last_known.add_unsent(charge, units);
    }

    fn add_to(&self, backlog: &mut Backlog, charge: &Charge, made: Made, change: Change) -> Account {
        if backlog.add(charge, made, change) {
            return Account::Backlog;
        }
        self.last_known.add_unsent(charge, change.units());
        self.problems.settlement_lost(&charge.limit, &charge.key, FULL);
        Account::InDoubt
    }

    /// Remembers a block that Redis has.
    pub(super) fn note_block(&self, charge: &Charge, ms: u64, round_trip: Duration) {
        let source = Source::Redis { losses: self.losses(), round_trip_ms: round_trip.as_millis() as u64 };
        self.blocks.set(charge, ms, source);
    }

    /// Blocks the key on this instance, and marks the block to be sent to Redis.
    pub(crate) fn start_block(&self, charge: &Charge, ms: u64) {
        self.blocks.set(charge, ms, Source::Pending);
    }

    /// Forgets all about a counter that is reset.
    pub(crate) fn forget(&self, charge: &Charge) {
        self.blocks.remove(charge.counter, None);
        self.last_known.forget(charge);
        self.with_backlog(|backlog| backlog.clear(charge.counter));
        self.forget_short(charge);
    }

    /// Forgets a billing period's block and usage, but not its spent credits.
    pub(crate) fn restart(&self, charge: &Charge) {
        self.unblock(charge);
        self.with_backlog(|backlog| backlog.restart(charge.counter));
        let credits_spent = self.last_known.usage(charge, self.clock.wall_ms()).in_redis.credits_spent;
        self.last_known.set_usage(charge, &Reading { credits_spent, ..Reading::default() }, 0);
        self.forget_short(charge);
    }

    pub(crate) fn unblock(&self, charge: &Charge) {
        self.blocks.remove(charge.counter, None);
        self.memory.run_one(Operation::Unblock, charge);
    }

    /// Forgets the key's denial, and what the local policy has counted in memory.
    pub(super) fn forget_short(&self, charge: &Charge) {
        self.last_known.end_denial(charge, u64::MAX);
        self.memory.run_one(Operation::Reset, charge);
    }

    /// How often Redis has been seen to lose data.
    pub(crate) fn losses(&self) -> u64 {
        self.losses.load(Relaxed)
    }

    /// How many adjustments and blocks have not reached Redis yet.
    pub(crate) fn pending(&self) -> usize {
        self.backlog_len() + self.blocks.pending()
    }

    /// Empties the backlog into the log, so that an operator can correct the invoices by hand.
    pub(crate) fn give_up(&self) {
        for (limit, key, window_start_ms, units) in self.with_backlog(Backlog::drain) {
            self.problems.settlement_lost(
                &limit,
                &key,
                "the limiter ended first; call `Limiter::flush` before the process exits",
            );
            tracing::warn!(limit = limit.name(), %key, window_start_ms, units, "this usage has not reached Redis");
        }
    }

    #[inline]
    pub(super) fn backlog_len(&self) -> usize {
        self.backlog_len.load(Relaxed)
    }

    pub(super) fn with_backlog<T>(&self, change: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = self.backlog.lock();
        let before = backlog.len();
        let result = change(&mut backlog);
        if backlog.len() != before {
            self.backlog_len.store(backlog.len(), Relaxed);
            metrics::backlog(backlog.len() as f64 - before as f64);
        }
        result
    }

    fn blocked_for(&self, charge: &Charge) -> u64 {
        self.blocks.get(charge.counter).map_or(0, |block| block.left(&self.clock))
    }
}

impl Drop for LocalState {
    fn drop(&mut self) {
        self.give_up();
    }
}
