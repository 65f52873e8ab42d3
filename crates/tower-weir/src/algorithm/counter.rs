//! What all algorithms share: blocks, waits, and a clock that may step back.

use std::time::Duration;

use super::{
    bucket::Bucket,
    fixed_window::FixedWindow,
    log::Log,
    meter::{Meter, Taken},
    sliding_counter::SlidingCounter,
};
use crate::quota::{Algorithm, Quota};

/// A counter as one request saw it, after the decision. Times are milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) remaining: u64,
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

    pub(crate) fn fits(&self) -> bool {
        self.retry == 0
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        (self.retry != Self::NEVER).then(|| Duration::from_millis(self.retry))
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
}

impl Counter {
    pub(crate) fn new(algorithm: Algorithm) -> Self {
        let state = match algorithm {
            Algorithm::SlidingWindow | Algorithm::SlidingLog => State::Log(Log::default()),
            Algorithm::SlidingCounter => State::SlidingCounter(SlidingCounter::default()),
            Algorithm::FixedWindow => State::FixedWindow(FixedWindow::default()),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => State::Bucket(Bucket::default()),
        };
        Self { written: 0, blocked_until: 0, state }
    }

    pub(crate) fn fits(&self, now: u64, quota: Quota, cost: u64) -> bool {
        quota.could_fit(cost) && self.blocked(now) == 0 && self.used(now, quota) + cost <= quota.burst()
    }

    /// Counts `cost`, whether or not it fits.
    pub(crate) fn admit(&mut self, now: u64, quota: Quota, cost: u64) -> Reading {
        let mut taken = Taken::default();
        if cost > 0 {
            let at = self.write_at(now);
            taken = self.meter_mut().take(at, quota, cost);
        }
        Reading { delay: taken.delay, mark: taken.mark, ..self.report(now, quota) }
    }

    pub(crate) fn peek(&self, now: u64, quota: Quota, cost: u64) -> Reading {
        let retry = if quota.could_fit(cost) { self.wait_for(now, quota, cost) } else { Reading::NEVER };
        Reading { retry, blocked: self.blocked(now), ..self.report(now, quota) }
    }

    /// For a request that was denied: starts a `block` if this counter is why, and says whether it did.
    pub(crate) fn start_block(&mut self, now: u64, quota: Quota, cost: u64, block: u64) -> bool {
        let starts =
            block > 0 && quota.could_fit(cost) && self.blocked(now) == 0 && !self.fits(now, quota, cost);
        if starts {
            self.blocked_until = self.write_at(now) + block;
        }
        starts
    }

    /// A counter with this one's block and no usage.
    pub(crate) fn block_alone(&self, algorithm: Algorithm) -> Self {
        Self { written: self.written, blocked_until: self.blocked_until, ..Self::new(algorithm) }
    }

    pub(crate) fn refund(&mut self, now: u64, quota: Quota, units: u64, mark: u64) {
        let at = self.write_at(now);
        self.meter_mut().refund(at, quota, units, mark);
    }

    /// Whether the counter says nothing that a new one would not.
    pub(crate) fn is_idle(&self, now: u64, period: u64) -> bool {
        now >= self.written.max(self.blocked_until) && self.meter().used(now, period) == 0
    }

    pub(crate) fn heap_size(&self) -> usize {
        match &self.state {
            State::Log(log) => log.heap_size(),
            _ => 0,
        }
    }

    fn report(&self, now: u64, quota: Quota) -> Reading {
        let available = quota.burst().saturating_sub(self.used(now, quota));
        let remaining = if self.blocked(now) > 0 { 0 } else { available };
        let reset = if remaining < quota.burst() { self.wait_for(now, quota, remaining + 1) } else { 0 };
        Reading { remaining, reset, ..Reading::default() }
    }

    /// How long until `units`, which could fit, are available.
    fn wait_for(&self, now: u64, quota: Quota, units: u64) -> u64 {
        let (at, target) = (now.max(self.written), quota.burst() - units);
        let over = self.used(now, quota) > target;
        let wait = if over { at - now + self.meter().wait(at, quota.period_ms(), target) } else { 0 };
        wait.max(self.blocked(now))
    }

    fn used(&self, now: u64, quota: Quota) -> u64 {
        self.meter().used(now.max(self.written), quota.period_ms())
    }

    fn blocked(&self, now: u64) -> u64 {
        if self.blocked_until > now.max(self.written) { self.blocked_until - now } else { 0 }
    }

    fn write_at(&mut self, now: u64) -> u64 {
        self.written = self.written.max(now);
        self.written
    }

    fn meter(&self) -> &dyn Meter {
        match &self.state {
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
        }
    }

    fn meter_mut(&mut self) -> &mut dyn Meter {
        match &mut self.state {
            State::Log(meter) => meter,
            State::SlidingCounter(meter) => meter,
            State::FixedWindow(meter) => meter,
            State::Bucket(meter) => meter,
        }
    }
}
