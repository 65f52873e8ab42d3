//! Counts what the local policy admits under a long quota, and queues it for Redis.

use std::sync::Arc;

use super::{
    adjustment::Adjustment,
    backlog::{Backlog, Full},
    local_state::LocalState,
    unconfirmed::UnconfirmedCharge,
};
use crate::{
    algorithm::{Counter, History, Reading},
    limiter::account::{Account, CatchUp},
    model::{Charge, Key, Limit, Made, Quota},
    store::Operation,
};

/// Usage waits this long for its key's plan. It is then sent under the rule's own quota.
const PLAN_WAIT_MS: u64 = 30_000;
/// If the rule's own quota is short, the usage can only be sent under the real plan, so it waits for longer.
const LONGEST_PLAN_WAIT_MS: u64 = 86_400_000;

/// Whether Redis may have a charge that it did not answer.
#[derive(Clone, Default)]
pub(crate) enum Doubt {
    #[default]
    None,
    /// It will never be known, so the units must not be sent again.
    Lasting,
    Unconfirmed(Arc<UnconfirmedCharge>),
}

impl LocalState {
    /// Decides a long window's charge. `local_part` returns this instance's part of what Redis had left. An admitted
    /// charge also gets the account in which it is recorded.
    pub(crate) fn charge_long_window(
        &self,
        charge: &Charge,
        local_part: impl Fn(u64) -> u64,
        doubt: &Doubt,
    ) -> (Option<Account>, Reading) {
        let now = self.clock.wall_ms();
        let bounds = &charge.limit.bounds();
        let (recorded, reading) = self.with_backlog(|backlog| {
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
            let recorded = self.record(backlog, charge, doubt, now);
            (Some(recorded), here(counter.admit(now, bounds, charge.cost)))
        });
        let unless_full = |full| {
            self.report_full(full);
            Account::Unsent
        };
        (recorded.map(|recorded| recorded.unwrap_or_else(unless_full)), reading)
    }

    /// Adds a forced charge or a refund of a long window to the backlog, without trying Redis first.
    pub(crate) fn add_pending(&self, operation: Operation, charge: &Charge) {
        let adjustment = Adjustment::new(operation, charge, self.clock.wall_ms());
        self.add(charge, adjustment);
    }

    /// The time at which Redis has the units that the local policy admitted at this `time`.
    pub(crate) fn time_in_redis(&self, charge: &Charge, time: u64) -> u64 {
        self.with_backlog(|backlog| backlog.time_in_redis(charge.counter, time))
    }

    /// Counts units of a long window in this instance alone, until Redis next answers.
    pub(crate) fn count_unsent(&self, charge: &Charge, units: i64) {
        self.last_known.add_unsent(charge, units);
    }

    /// Queues `units` that the local policy has counted in memory. A refund has negative units.
    pub(crate) fn catch_up_later(&self, charge: &Charge, catch_up: &CatchUp, units: i64) {
        let charge = charge.clone().under(catch_up.limit.clone()).made(None);
        let time = if units < 0 { catch_up.admitted_at } else { self.clock.wall_ms() };
        let mut adjustment = Adjustment::of_local_units(units, &charge, time);
        adjustment.is_new_key = units > 0 && (catch_up.awaits_plan || !self.last_known.knows(&charge));
        if !catch_up.awaits_plan {
            return self.add(&charge, adjustment);
        }
        let name = charge.limit.series().id_by_name(&charge.key);
        let added = self.with_backlog(|backlog| backlog.add_without_plan(name, adjustment));
        // Nobody can say that the key has a quota whose usage must reach Redis.
        if let Err(full) = added
            && charge.quota().catches_up()
        {
            self.report_full(full);
        }
    }

    /// Lets the usage that has waited for a key's plan go to Redis under that `plan`.
    #[inline]
    pub(crate) fn note_plan(&self, charge: &Charge, plan: Quota) {
        if self.has_usage_without_plan() {
            let name = charge.limit.series().id_by_name(&charge.key);
            let waiting = self.with_backlog(|backlog| backlog.take_without_plan(Some(name), |_| true));
            waiting.into_iter().for_each(|adjustment| self.add_under(adjustment, plan));
        }
    }

    /// Remembers the plan of a request that is being decided, if it has credits.
    #[inline]
    pub(crate) fn note_credits(&self, charge: &Charge) {
        if charge.quota().credits() > 0 && !charge.lookup.has_failed() {
            self.credit_plans.remember(charge);
        }
    }

    /// The limit under which a pending adjustment goes to Redis. After a top-up, its units must take the new credits.
    pub(super) fn newest_limit(&self, limit: &Limit, key: &Key, made: Made) -> Limit {
        let quota = limit.quota();
        let newest = quota.is_billing_period().then(|| self.credit_plans.recall_for(limit, key)).flatten();
        match newest {
            Some(newest) => {
                limit.with_quota(quota.for_pending_usage(newest, made.first, self.clock.wall_ms()))
            }
            None => limit.clone(),
        }
    }

    /// Gives up waiting for the plans that have not come in time, or for `all`.
    pub(crate) fn stop_waiting_for_plans(&self, all: bool) {
        if self.has_usage_without_plan() {
            let now = self.clock.wall_ms();
            let is_due = |Adjustment { limit, made, .. }: &Adjustment| match limit.quota().catches_up() {
                true => all || now >= made.first + PLAN_WAIT_MS,
                false => now >= made.first + LONGEST_PLAN_WAIT_MS,
            };
            for adjustment in self.with_backlog(|backlog| backlog.take_without_plan(None, is_due)) {
                // The key may not have the credits that the rule's own quota has.
                let quota = adjustment.limit.quota();
                self.add_under(adjustment, quota.with_credits(0).unwrap_or(quota));
            }
        }
    }

    fn add_under(&self, mut adjustment: Adjustment, quota: Quota) {
        if quota.catches_up() && !quota.is_unlimited() {
            adjustment.limit = adjustment.limit.with_quota(quota);
            adjustment.is_new_key = false;
            self.add(&adjustment.to_call().1, adjustment);
        }
    }

    fn add(&self, charge: &Charge, adjustment: Adjustment) {
        if let Err(full) = self.with_backlog(|backlog| backlog.add(charge.counter, adjustment)) {
            self.report_full(full);
        }
    }

    fn record(
        &self,
        backlog: &mut Backlog,
        charge: &Charge,
        doubt: &Doubt,
        now: u64,
    ) -> Result<Account, Full> {
        match doubt {
            Doubt::Unconfirmed(unconfirmed) if unconfirmed.serve(backlog) => {
                Ok(Account::Unconfirmed(unconfirmed.clone()))
            }
            Doubt::Lasting => {
                self.last_known.add_unsent(charge, charge.cost as i64);
                Ok(Account::Unsent)
            }
            // A call that has been resolved meanwhile has been undone, if it ran.
            Doubt::Unconfirmed(_) | Doubt::None => {
                let mut usage = Adjustment::new(Operation::Force, &charge.clone().made(None), now);
                usage.is_new_key = !self.last_known.knows(charge);
                backlog.add(charge.counter, usage).map(|()| Account::InBacklog)
            }
        }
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
            let plan = limit.quota().for_pending_usage(*quota, made.first, now);
            apply(&mut history, now, &plan, units.unsigned_abs(), Some(*made));
        }
        let mut counter = Counter::with(history);
        counter.block(now, bounds, self.blocked_for(charge));
        (counter, left)
    }
}
