//! Takes in what Redis says: its answers, and that it has lost data.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    backlog::Id,
    counts::{Count, CountSource},
    local_state::{Evictions, LocalState},
};
use crate::{
    algorithm::Reading,
    model::{Charge, FailurePolicy},
    observe::Reason,
    store::{Answer, AnswerTime, Detail, Listener, Loss, Operation, Part},
};

/// A Redis that evicts does so all the time, so what it has lost is looked for no more often than this.
const EVICTION_INTERVAL_MS: u64 = 10_000;

impl Listener for LocalState {
    fn on_answer(&self, operation: Operation, parts: &[Part], answer: &Answer, time: AnswerTime) {
        match operation {
            Operation::Reset => parts.iter().for_each(|part| self.forget(&part.charge)),
            Operation::Restart | Operation::Unblock => {
                parts.iter().for_each(|part| self.unblock(&part.charge))
            }
            Operation::Report(_) => return,
            _ => {}
        }
        let is_denial = matches!(operation, Operation::Charge | Operation::Deny) && !answer.admitted;
        // A denial can start a block, or be the last of equal requests of which some were admitted.
        if operation != Operation::Peek {
            self.traffic.note_write();
        }
        let lowers = operation.is_refund() || operation == Operation::Restart;
        let source = if lowers { CountSource::OwnRefund } else { CountSource::Other };
        for (part @ Part { charge, .. }, reading) in parts.iter().zip(&answer.readings) {
            if reading.blocked > 0 {
                self.note_block(charge, reading.blocked, time);
            } else if operation.is_settlement() {
                self.blocks.check_soon(charge.counter);
            }
            // A slot can be freed at any moment, on any instance, so nothing else is remembered of slots.
            if charge.quota().is_concurrent() {
                continue;
            }
            self.note_part(part, reading, || self.note_usage(charge, reading, answer.admitted, time, source));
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

    fn on_resolved(&self, _: Operation, parts: &[Part], answer: &Answer, time: AnswerTime) {
        self.traffic.note_write();
        for (part @ Part { charge, .. }, reading) in parts.iter().zip(&answer.readings) {
            // The other limits of the call have been told that it failed, and have acted on that.
            if charge.quota().is_billing_period() {
                let count = Count::of(reading, time);
                self.note_part(part, reading, || {
                    self.last_known.set_billing_usage(charge, count, CountSource::Receipt)
                });
            }
        }
    }

    fn on_loss(&self, loss: &Loss<'_>, cause: &str) {
        self.losses.fetch_add(1, Relaxed);
        if loss.is_eviction {
            self.problems.uncounted(Reason::StoreLost, cause);
            self.evictions.lock().whole_at.get_or_insert(loss.whole_at);
            self.look_for_evicted();
        } else {
            self.problems.store_lost(cause);
            self.start_restoring(loss);
        }
    }

    fn losses(&self) -> u64 {
        self.losses.load(Relaxed)
    }
}

impl LocalState {
    /// Starts to restore whatever Redis has evicted, if that is due.
    pub(super) fn look_for_evicted(&self) {
        let now = self.clock.steady_ms();
        let mut evictions = self.evictions.lock();
        if let Some(whole_at) = evictions.whole_at.filter(|_| now >= evictions.next_at) {
            *evictions = Evictions { next_at: now + EVICTION_INTERVAL_MS, whole_at: None };
            drop(evictions);
            self.start_restoring(&Loss { is_eviction: true, whole_at, may_affect: &|_| true });
        }
    }

    fn start_restoring(&self, loss: &Loss<'_>) {
        self.frozen.freeze(&self.last_known, loss);
        self.blocks.check_all_soon();
    }

    /// Calls `note_usage`, and takes the part out of the backlog if it is an adjustment.
    fn note_part(&self, Part { charge, detail }: &Part, reading: &Reading, note_usage: impl FnOnce()) {
        match *detail {
            Detail::Adjustment { serial } => {
                self.confirm((charge.counter, serial), charge, reading, note_usage)
            }
            _ => note_usage(),
        }
    }

    fn confirm(&self, id: Id, charge: &Charge, reading: &Reading, note_usage: impl FnOnce()) {
        let quota = charge.quota();
        // The units move from the backlog to the last known state under the lock, so that every decision counts them
        // exactly once.
        let adjustment = self.with_backlog(|backlog| {
            note_usage();
            // This comes before the adjustment leaves the backlog, so that a flush sees no gap between the two.
            self.threshold_watch.note_final(charge, reading);
            self.last_known.end_repeat(charge);
            let adjustment = backlog.finish(id)?;
            if quota.is_billing_period() && adjustment.units > 0 {
                backlog.note_arrival(charge, reading.refund_tag);
            }
            // Redis now has all that the local policy counted in memory.
            if quota.catches_up() && !quota.is_long_window() && !backlog.has(id.0) {
                self.memory.run_one(Operation::Reset, charge);
            }
            Some(adjustment)
        });
        if let Some(waiter) = adjustment.and_then(|adjustment| adjustment.waiter) {
            let _ = waiter.send(Ok(*reading));
        }
    }

    fn note_usage(
        &self,
        charge: &Charge,
        reading: &Reading,
        is_admitted: bool,
        time: AnswerTime,
        source: CountSource,
    ) {
        let quota = charge.quota();
        if quota.is_billing_period() {
            self.last_known.set_billing_usage(charge, Count::of(reading, time), source);
        } else if !quota.is_remembered() || !self.may_decide_locally(charge) {
            // No policy will ask for it.
        } else if quota.is_long_window() {
            let used =
                if is_admitted { quota.burst().saturating_sub(reading.remaining) } else { reading.used };
            self.last_known.set_window_usage(charge, reading, used);
        } else if reading.blocked == 0 {
            self.last_known.set_rate_usage(charge, reading, time, self.local_counts.is_ahead(&self.clock));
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
        self.blocks.note_answer(charge, ms, time, self.losses());
    }

    fn may_decide_locally(&self, charge: &Charge) -> bool {
        charge.limit.failure_policy().unwrap_or(self.default_policy) != FailurePolicy::Closed
    }
}
