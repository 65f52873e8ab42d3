//! What all algorithms share: blocks, waits, and a clock that may step back.

use std::time::Duration;

use super::{
    bucket::Bucket,
    fixed_window::FixedWindow,
    log::Log,
    meter::{LATEST, Meter, Taken},
    sliding_counter::SlidingCounter,
    slots::Slots,
};
use crate::model::{Algorithm, Bounds};

/// A counter as one request saw it, after the decision. Times are milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) remaining: u64,
    /// Debt included. It need only be set when nothing remains.
    pub(crate) used: u64,
    /// By how much this operation raised the usage.
    pub(crate) taken: u64,
    pub(crate) reset: u64,
    /// 0 if the cost fits, and [`Reading::NEVER`] if it never can.
    pub(crate) retry: u64,
    pub(crate) blocked: u64,
    pub(crate) delay: u64,
    /// Tells a refund where an admission's units went.
    pub(crate) mark: u64,
}

impl Reading {
    pub(crate) const NEVER: u64 = u64::MAX;

    pub(crate) const LATEST: u64 = LATEST;

    /// The same reading for a key that is blocked for at least `ms`.
    pub(crate) fn blocked_for(self, ms: u64) -> Self {
        let blocked = self.blocked.max(ms);
        Self { remaining: 0, blocked, reset: self.reset.max(blocked), retry: self.retry.max(blocked), ..self }
    }

    pub(crate) fn fits(&self) -> bool {
        self.retry == 0
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        (self.retry != Self::NEVER).then(|| Duration::from_millis(self.retry))
    }

    /// The same reading with so much used of `burst`.
    pub(crate) fn with_used(self, used: u64, burst: u64) -> Self {
        Self { used, remaining: if self.blocked > 0 { 0 } else { burst.saturating_sub(used) }, ..self }
    }

    /// The same reading `age` later, if nothing has changed.
    pub(crate) fn aged(self, age: u64) -> Self {
        let less = |wait: u64| if wait == Self::NEVER { wait } else { wait.saturating_sub(age) };
        Self { reset: less(self.reset), retry: less(self.retry), blocked: less(self.blocked), ..self }
    }
}

/// The state of one key under one limit.
#[derive(Debug)]
pub(crate) struct Counter {
    /// The latest time that a write has seen. An earlier clock is read as this.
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
}

impl Counter {
    pub(crate) fn new(algorithm: Algorithm) -> Self {
        let state = match algorithm {
            Algorithm::SlidingWindow | Algorithm::SlidingLog => State::Log(Log::default()),
            Algorithm::SlidingCounter => State::SlidingCounter(SlidingCounter::default()),
            Algorithm::FixedWindow => State::FixedWindow(FixedWindow::default()),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => State::Bucket(Bucket::default()),
            Algorithm::Concurrent => State::Slots(Slots::default()),
        };
        Self { written: 0, blocked_until: 0, state }
    }

    pub(crate) fn fits(&self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        let forgiven = self.forgiven(bounds);
        let (counter, quota) = (forgiven.as_ref().unwrap_or(self), bounds.quota);
        quota.could_fit(cost) && self.blocked(now) == 0 && counter.used(now, bounds) + cost <= quota.burst()
    }

    /// Counts `cost`, whether or not it fits.
    pub(crate) fn admit(&mut self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
        let mut taken = Taken::default();
        if cost > 0 {
            let at = self.write_at(now, bounds);
            taken = self.meter_mut().take(at, bounds.quota, cost);
        }
        Reading { taken: cost, delay: taken.delay, mark: taken.mark, ..self.report(now, bounds, None) }
    }

    /// Counts what has already happened.
    pub(crate) fn force(&mut self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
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

    /// For a request that was denied: starts a block if this counter is why, and says whether it did.
    pub(crate) fn start_block(&mut self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        let starts = bounds.block_ms > 0
            && bounds.quota.could_fit(cost)
            && self.blocked(now) == 0
            && !self.fits(now, bounds, cost);
        if starts {
            self.blocked_until = self.write_at(now, bounds) + bounds.block_ms;
        }
        starts
    }

    /// A counter with this one's block and no usage.
    pub(crate) fn block_alone(&self, algorithm: Algorithm) -> Self {
        Self { written: self.written, blocked_until: self.blocked_until, ..Self::new(algorithm) }
    }

    pub(crate) fn refund(&mut self, now: u64, bounds: &Bounds, units: u64, mark: u64) {
        let at = self.write_at(now, bounds);
        self.meter_mut().refund(at, bounds.quota, units, mark);
    }

    /// Whether the counter says nothing that a new one would not.
    pub(crate) fn is_idle(&self, now: u64, period: u64) -> bool {
        now >= self.written.max(self.blocked_until) && self.meter().is_idle(now, period)
    }

    pub(crate) fn heap_size(&self) -> usize {
        match &self.state {
            State::Log(log) => log.heap_size(),
            _ => 0,
        }
    }

    /// How the counter stands, and if a `cost` is asked about, how long that has to wait.
    fn report(&self, now: u64, bounds: &Bounds, cost: Option<u64>) -> Reading {
        let forgiven = self.forgiven(bounds);
        let (counter, quota) = (forgiven.as_ref().unwrap_or(self), bounds.quota);
        let (at, used, blocked) = (now.max(self.written), counter.used(now, bounds), self.blocked(now));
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

    /// The counter without the debt that `bounds` forgive, if that changes how it runs down. In a log or a
    /// fixed window it does not, as all units end at their own times.
    fn forgiven(&self, bounds: &Bounds) -> Option<Self> {
        let (most, period) = (bounds.most_used?, bounds.quota.period_ms());
        let state = match &self.state {
            State::Bucket(bucket) => State::Bucket(bucket.capped(self.written, period, most)),
            State::SlidingCounter(counts) => State::SlidingCounter(counts.capped(most)),
            State::Log(_) | State::FixedWindow(_) | State::Slots(_) => return None,
        };
        Some(Self { state, ..*self })
    }

    fn used(&self, now: u64, bounds: &Bounds) -> u64 {
        let used = self.meter().used(now.max(self.written), &bounds.quota);
        used.min(bounds.most_used.unwrap_or(u64::MAX))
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
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
            State::Slots(meter) => meter,
        }
    }

    fn meter_mut(&mut self) -> &mut dyn Meter {
        match &mut self.state {
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
            State::Slots(meter) => meter,
        }
    }
}
