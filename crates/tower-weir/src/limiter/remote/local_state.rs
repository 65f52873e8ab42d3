//! What this instance knows about each key without Redis: its last known state, its block and its pending usage.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    backlog::Backlog,
    blocks::Blocks,
    frozen::FrozenCounts,
    last_known::{LastKnown, Need},
    traffic::Traffic,
};
use crate::{
    algorithm::Reading,
    limiter::{plans::Plans, threshold_watch::ThresholdWatch},
    model::{Charge, Clock, CounterId, FailurePolicy, random},
    observe::{Problems, metrics},
    store::{AnswerTime, Listener, Operation, memory::MemoryStore, table::Horizon},
};

pub(crate) struct LocalState {
    pub(crate) last_known: LastKnown,
    pub(crate) traffic: Traffic,
    pub(super) blocks: Blocks,
    pub(super) frozen: FrozenCounts,
    /// The newest plan of each key that has credits.
    pub(super) credit_plans: Plans,
    pub(super) threshold_watch: Arc<ThresholdWatch>,
    backlog: Mutex<Backlog>,
    /// The backlog's length, how many of its entries wait to be sent, and how many wait for a plan. Requests need not
    /// lock it while these are 0.
    backlog_len: AtomicUsize,
    backlog_waiting: AtomicUsize,
    backlog_without_plan: AtomicUsize,
    /// How often Redis has been seen to lose data.
    pub(super) losses: AtomicU64,
    pub(super) evictions: Mutex<Evictions>,
    /// The local policy counts every quota here that is not a long window.
    pub(super) memory: Arc<MemoryStore>,
    /// Until this time, such a quota may have a remembered denial or a local count, which an answer from Redis must
    /// replace.
    pub(super) local_counts: Horizon,
    pub(super) default_policy: FailurePolicy,
    /// Keeps the ids in this instance's log apart from those of every other.
    pub(super) instance: u64,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
}

#[derive(Default)]
pub(super) struct Evictions {
    /// When this instance may next look for what Redis has evicted.
    pub(super) next_at: u64,
    /// If Redis has evicted keys since the last look, when it was last seen before that.
    pub(super) whole_at: Option<u64>,
}

impl LocalState {
    pub(crate) fn new(
        bytes: usize,
        memory: Arc<MemoryStore>,
        threshold_watch: Arc<ThresholdWatch>,
        default_policy: FailurePolicy,
        clock: Clock,
        problems: Arc<Problems>,
    ) -> Self {
        Self {
            last_known: LastKnown::new(bytes * 8 / 19, &clock),
            traffic: Traffic::default(),
            blocks: Blocks::new(bytes * 2 / 19, &clock, &problems),
            frozen: FrozenCounts::default(),
            credit_plans: Plans::new(bytes / 19, &clock),
            threshold_watch,
            backlog: Mutex::new(Backlog::new(bytes * 8 / 19)),
            backlog_len: AtomicUsize::new(0),
            backlog_waiting: AtomicUsize::new(0),
            backlog_without_plan: AtomicUsize::new(0),
            losses: AtomicU64::new(0),
            evictions: Mutex::default(),
            instance: random::unique_id(),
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

    /// Blocks a key that is over its limit on this instance, and marks the block to be sent to Redis.
    pub(crate) fn start_block(&self, charge: &Charge, ms: u64) {
        self.blocks.start(charge, ms, true);
    }

    /// Does the same for an operator's block.
    pub(crate) fn start_operators_block(&self, charge: &Charge, ms: u64) {
        self.blocks.start(charge, ms, false);
    }

    /// A reservation has been settled for less. If the local policy has blocked the key meanwhile, that block is lifted. A
    /// key that is still over its limit gets a new one with its next request.
    pub(crate) fn lift_breach(&self, charge: &Charge) {
        if self.blocks.lift_breach(charge.counter, self.losses()) {
            self.memory.run_one(Operation::Unblock, charge);
        }
    }

    /// Takes in a reset or an unblock, so that the local policy starts afresh even if Redis is unavailable.
    pub(crate) fn clear(&self, charge: &Charge, operation: Operation) {
        match operation {
            Operation::Reset => self.forget(charge),
            // A billing period's pending usage is not dropped. It is sent ahead of the reset, because the invoice
            // needs it.
            Operation::Restart => self.restart(charge),
            _ => self.unblock(charge),
        }
    }

    /// Forgets all about a counter that is reset.
    pub(crate) fn forget(&self, charge: &Charge) {
        self.blocks.lift(charge.counter, self.losses());
        self.last_known.forget(charge.asker());
        self.frozen.remove(charge.counter);
        self.with_backlog(|backlog| backlog.clear(charge.counter));
        self.forget_local_count(charge);
    }

    /// Forgets a billing period's block and usage, but not its spent credits.
    fn restart(&self, charge: &Charge) {
        self.unblock(charge);
        self.with_backlog(|backlog| backlog.restart(charge.counter));
        self.last_known.clear_usage(charge.counter, u64::MAX);
        self.frozen.reset(charge.counter, u64::MAX);
        self.forget_local_count(charge);
    }

    pub(crate) fn unblock(&self, charge: &Charge) {
        self.blocks.lift(charge.counter, self.losses());
        self.last_known.end_repeat(charge);
        self.memory.run_one(Operation::Unblock, charge);
    }

    /// Takes in an unblock or a reset that another instance made at this `time`. If this instance knows the counter as a
    /// billing period, it returns a charge with which to read it again.
    pub(super) fn note_lift(&self, counter: CounterId, is_reset: bool, time: AnswerTime) -> Option<Charge> {
        if let Some(charge) = self.blocks.note_lift(counter, time, self.losses()) {
            self.memory.run_one(Operation::Unblock, &charge);
        }
        if !is_reset {
            return None;
        }
        self.memory.remove(counter);
        self.frozen.reset(counter, time.latest);
        self.last_known.clear_usage(counter, time.latest)
    }

    /// Forgets the key's denial, and what the local policy has counted in memory.
    pub(super) fn forget_local_count(&self, charge: &Charge) {
        self.last_known.end_denial(charge, u64::MAX);
        self.memory.run_one(Operation::Reset, charge);
    }

    /// How many adjustments, blocks and restorations have not reached Redis yet.
    pub(crate) fn pending(&self) -> usize {
        self.backlog_len.load(Relaxed) + self.blocks.pending() + self.frozen.len()
    }

    pub(crate) fn has_billing_usage(&self) -> bool {
        self.with_backlog(|backlog| backlog.all().any(|(_, one, _)| one.limit.quota().is_billing_period()))
    }

    #[inline]
    pub(super) fn has_usage_without_plan(&self) -> bool {
        self.backlog_without_plan.load(Relaxed) > 0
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
        self.backlog_without_plan.store(backlog.without_plan(), Relaxed);
        if backlog.postponed() != was_postponed {
            metrics::backlog(backlog.postponed() as f64 - was_postponed as f64);
        }
        result
    }

    /// Whether Redis is about to get a change to the counter, which could end a denial.
    #[inline]
    fn is_being_adjusted(&self, charge: &Charge) -> bool {
        self.backlog_len.load(Relaxed) > 0 && self.backlog.lock().has(charge.counter)
    }

    pub(super) fn blocked_for(&self, charge: &Charge) -> u64 {
        self.blocks.get(charge.counter).map_or(0, |block| block.left(&self.clock))
    }
}
