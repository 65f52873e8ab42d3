//! What all algorithms share: blocks, waits, and a clock that may step back.

use super::{
    billing::{Balance, History, Moment},
    bucket::Bucket,
    fixed_window::FixedWindow,
    log::Log,
    meter::{Meter, Taken},
    reading::Reading,
    sliding_counter::SlidingCounter,
    slots::Slots,
};
use crate::model::{Algorithm, Bounds, Made, Quota, Window};

/// The state of one key under one limit.
#[derive(Debug)]
pub(crate) struct Counter {
    /// The latest time of any write. If the clock steps back, this time is used in its place.
    written: u64,
    blocked_until: u64,
    state: State,
}

#[derive(Debug)]
enum State {
    Log(Log),
    SlidingCounter(SlidingCounter),
    FixedWindow(FixedWindow),
    Bucket(Bucket),
    Slots(Slots),
    Billing(Box<History>),
}

impl Counter {
    pub(crate) fn new(quota: &Quota) -> Self {
        let state = match quota.algorithm() {
            _ if quota.is_billing_period() => State::Billing(Box::default()),
            Algorithm::SlidingWindow | Algorithm::SlidingLog => State::Log(Log::default()),
            Algorithm::SlidingCounter => State::SlidingCounter(SlidingCounter::default()),
            Algorithm::FixedWindow => State::FixedWindow(FixedWindow::default()),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => State::Bucket(Bucket::default()),
            Algorithm::Concurrent => State::Slots(Slots::default()),
        };
        Self { written: 0, blocked_until: 0, state }
    }

    pub(crate) fn with(history: History) -> Self {
        Self { written: 0, blocked_until: 0, state: State::Billing(Box::new(history)) }
    }

    pub(crate) fn fits(&self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        if let State::Billing(_) = self.state {
            return self.peek(now, bounds, cost).fits();
        }
        let forgiven = self.forgiven(bounds);
        let counter = forgiven.as_ref().unwrap_or(self);
        let quota = bounds.quota;
        quota.could_fit(cost) && self.blocked(now) == 0 && counter.used(now, bounds) + cost <= quota.burst()
    }

    /// Counts `cost`, whether or not it fits.
    pub(crate) fn admit(&mut self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
        if let State::Billing(_) = self.state {
            return self.force(now, bounds, cost, None);
        }
        let mut taken = Taken::default();
        if cost > 0 {
            let at = self.write_at(now, bounds);
            taken = self.meter_mut().take(at, bounds.quota, cost);
        }
        Reading { taken: cost, delay: taken.delay, mark: taken.mark, ..self.report(now, bounds, None) }
    }

    /// Counts usage that has already happened. Only a billing period uses the time at which it was `made`.
    pub(crate) fn force(&mut self, now: u64, bounds: &Bounds, cost: u64, made: Option<Made>) -> Reading {
        if let State::Billing(history) = &mut self.state {
            let at = self.written.max(now);
            let before = history.balance(at, &bounds.quota);
            if cost > 0 {
                self.written = at;
                history.record(at, &bounds.quota, cost, made);
            }
            let after = history.balance(at, &bounds.quota);
            return after.reading(before, bounds, self.moment(now, bounds), None);
        }
        let before = self.report(now, bounds, None).used;
        let after = self.admit(now, bounds, cost);
        Reading { taken: after.used.saturating_sub(before), delay: 0, mark: 0, ..after }
    }

    /// Blocks the key for `time`, unless it is blocked for longer.
    pub(crate) fn block(&mut self, now: u64, bounds: &Bounds, time: u64) {
        self.blocked_until = self.blocked_until.max(self.write_at(now, bounds) + time);
    }

    pub(crate) fn unblock(&mut self) {
        self.blocked_until = 0;
    }

    pub(crate) fn peek(&self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
        self.report(now, bounds, Some(cost))
    }

    /// Starts a block if this counter is the one that denied the request. Returns whether it did.
    pub(crate) fn start_block(&mut self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        let starts = bounds.block_ms > 0
            && self.blocked(now) == 0
            && (1..Reading::NEVER).contains(&self.peek(now, bounds, cost).retry);
        if starts {
            self.blocked_until = self.write_at(now, bounds) + bounds.block_ms;
        }
        starts
    }

    /// A counter with this one's block and no usage.
    pub(crate) fn block_alone(&self, quota: &Quota) -> Self {
        Self { written: self.written, blocked_until: self.blocked_until, ..Self::new(quota) }
    }

    pub(crate) fn refund(&mut self, now: u64, bounds: &Bounds, units: u64, mark: u64, made: Option<Made>) {
        let at = self.write_at(now, bounds);
        match &mut self.state {
            State::Billing(history) => history.give_back(at, &bounds.quota, units, made),
            _ => self.meter_mut().refund(at, bounds.quota, units, mark),
        }
    }

    /// Resets a billing period's usage, and lifts its block.
    pub(crate) fn restart(&mut self, now: u64) {
        (self.written, self.blocked_until) = (self.written.max(now), 0);
        if let State::Billing(history) = &mut self.state {
            history.restart();
        }
    }

    /// What a billing period has spent in this `window`.
    pub(crate) fn spent(&self, window: Window) -> u64 {
        if let State::Billing(history) = &self.state { history.spent(window) } else { 0 }
    }

    /// Whether the counter is equal to a new one, so that it can be forgotten.
    pub(crate) fn is_idle(&self, now: u64, period: u64) -> bool {
        now >= self.written.max(self.blocked_until) && self.meter().is_idle(now, period)
    }

    pub(crate) fn heap_size(&self) -> usize {
        match &self.state {
            State::Log(log) => log.heap_size(),
            State::Billing(history) => history.heap_size(),
            _ => 0,
        }
    }

    /// Reads the counter. If a `cost` is given, the reading also says how long that cost has to wait.
    fn report(&self, now: u64, bounds: &Bounds, cost: Option<u64>) -> Reading {
        if let State::Billing(history) = &self.state {
            let balance = history.balance(now.max(self.written), &bounds.quota);
            return balance.reading(balance, bounds, self.moment(now, bounds), cost);
        }
        let forgiven = self.forgiven(bounds);
        let counter = forgiven.as_ref().unwrap_or(self);
        let quota = bounds.quota;
        let at = now.max(self.written);
        let used = counter.used(now, bounds);
        let blocked = self.blocked(now);
        let wait_for = |units: u64| match quota.burst() - units {
            target if used > target => blocked.max(at - now + counter.meter().wait(at, &quota, target)),
            _ => blocked,
        };
        let remaining = if blocked > 0 { 0 } else { quota.burst().saturating_sub(used) };
        let reset = if remaining < quota.burst() { wait_for(remaining + 1) } else { 0 };
        let retry = match cost {
            Some(cost) if quota.could_fit(cost) => wait_for(cost),
            Some(_) => Reading::NEVER,
            None => 0,
        };
        Reading { remaining, used, reset, retry, blocked, ..Reading::default() }
    }

    fn moment(&self, now: u64, bounds: &Bounds) -> Moment {
        let at = now.max(self.written);
        Moment { at, window_left: bounds.quota.window(at).end - now, blocked: self.blocked(now) }
    }

    /// The counter with its debt cut to the cap in `bounds`, for the algorithms in which debt changes how fast usage
    /// falls. In a log or a fixed window it does not, because every unit ends at its own time.
    fn forgiven(&self, bounds: &Bounds) -> Option<Self> {
        let most = bounds.debt_cap?;
        let period = bounds.quota.period_ms();
        let state = match &self.state {
            State::Bucket(bucket) => State::Bucket(bucket.capped(self.written, period, most)),
            State::SlidingCounter(counts) => State::SlidingCounter(counts.capped(most)),
            State::Log(_) | State::FixedWindow(_) | State::Slots(_) | State::Billing(_) => return None,
        };
        Some(Self { state, ..*self })
    }

    fn used(&self, now: u64, bounds: &Bounds) -> u64 {
        let used = self.meter().used(now.max(self.written), &bounds.quota);
        used.min(bounds.debt_cap.unwrap_or(u64::MAX))
    }

    fn blocked(&self, now: u64) -> u64 {
        if self.blocked_until > now.max(self.written) { self.blocked_until - now } else { 0 }
    }

    /// Prepares for a change, and gives its time.
    fn write_at(&mut self, now: u64, bounds: &Bounds) -> u64 {
        if let Some(forgiven) = self.forgiven(bounds) {
            *self = forgiven;
        }
        self.written = self.written.max(now);
        self.written
    }

    fn meter(&self) -> &dyn Meter {
        match &self.state {
            State::Billing(meter) => &**meter,
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
            State::Slots(meter) => meter,
        }
    }

    fn meter_mut(&mut self) -> &mut dyn Meter {
        match &mut self.state {
            State::Billing(meter) => &mut **meter,
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
            State::Slots(meter) => meter,
        }
    }
}

impl Reading {
    /// The same reading once the admission of `cost` that it shows has been undone.
    pub(crate) fn given_back(self, quota: &Quota, cost: u64) -> Self {
        let undone = Self { taken: 0, credits_taken: 0, ..self };
        if quota.is_billing_period() {
            let used = self.used.saturating_sub(cost.saturating_sub(self.credits_taken));
            let balance =
                Balance { used, credits_spent: self.credits_spent.saturating_sub(self.credits_taken) };
            return Self {
                remaining: balance.remaining(quota),
                used,
                credits_spent: balance.credits_spent,
                ..undone
            };
        }
        let returned = if quota.algorithm() == Algorithm::LeakyBucket { 0 } else { cost };
        Self { remaining: self.remaining + returned, used: self.used.saturating_sub(returned), ..undone }
    }
}
