//! What all algorithms share: blocks, waits, and a clock that may step back.

use super::{
    billing::{Balance, History},
    bucket::Bucket,
    fixed_window::FixedWindow,
    log::Log,
    meter::{Meter, Time},
    reading::Reading,
    sliding_counter::SlidingCounter,
    slots::Slots,
};
use crate::model::{Algorithm, Bounds, Kind, Made, Quota};

/// A smaller step back of the clock is waited out. `helpers.lua` says why.
const MAX_CLOCK_SKEW_MS: u64 = 30_000;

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

/// Runs the `body` with the state's meter. Unlike a trait object, this lets the compiler inline each algorithm.
macro_rules! with_meter {
    ($state:expr, |$meter:ident| $body:expr) => {
        match $state {
            State::Log($meter) => $body,
            State::SlidingCounter($meter) => $body,
            State::FixedWindow($meter) => $body,
            State::Bucket($meter) => $body,
            State::Slots($meter) => $body,
            State::Billing($meter) => $body,
        }
    };
}

impl Counter {
    pub(crate) fn new(quota: &Quota) -> Self {
        let state = match quota.kind() {
            Kind::Rate(Algorithm::SlidingWindow | Algorithm::SlidingLog) => State::Log(Log::default()),
            Kind::Rate(Algorithm::SlidingCounter) => State::SlidingCounter(SlidingCounter::default()),
            Kind::Rate(Algorithm::FixedWindow) => State::FixedWindow(FixedWindow::default()),
            Kind::Rate(Algorithm::TokenBucket | Algorithm::LeakyBucket) => State::Bucket(Bucket::default()),
            Kind::Rate(Algorithm::Concurrent) | Kind::Slots => State::Slots(Slots::default()),
            Kind::BillingPeriod { .. } => State::Billing(Box::default()),
        };
        Self { written: 0, blocked_until: 0, state }
    }

    pub(crate) fn with(history: History) -> Self {
        Self { written: 0, blocked_until: 0, state: State::Billing(Box::new(history)) }
    }

    pub(crate) fn fits(&self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        self.blocked(now) == 0 && self.has_room(now, bounds, cost)
    }

    /// Whether `cost` would fit if the key were not blocked.
    pub(crate) fn has_room(&self, now: u64, bounds: &Bounds, cost: u64) -> bool {
        let forgiven = self.forgiven(bounds);
        let time = Time { blocked: 0, ..self.time(now) };
        with_meter!(&forgiven.as_ref().unwrap_or(self).state, |meter| meter.fits(time, bounds, cost))
    }

    /// Counts a `cost` that fits.
    pub(crate) fn admit(&mut self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
        if cost == 0 {
            return self.read(now, bounds, None);
        }
        let at = self.write_at(now, bounds);
        let taken = with_meter!(&mut self.state, |meter| meter.take(at, bounds.quota, cost, None));
        Reading {
            credits_taken: taken.credits,
            delay: taken.delay,
            refund_tag: taken.refund_tag,
            ..self.read(now, bounds, None)
        }
    }

    /// Counts usage that has already happened, whether or not it fits.
    pub(crate) fn force(&mut self, now: u64, bounds: &Bounds, cost: u64, made: Option<Made>) -> Reading {
        if cost > 0 {
            let at = self.write_at(now, bounds);
            with_meter!(&mut self.state, |meter| meter.take(at, bounds.quota, cost, made));
        }
        self.read(now, bounds, None)
    }

    /// Blocks the key for `time`, unless it is blocked for longer. Returns when that time ends.
    pub(crate) fn block(&mut self, now: u64, bounds: &Bounds, time: u64) -> u64 {
        let end = self.write_at(now, bounds) + time;
        self.blocked_until = self.blocked_until.max(end);
        end
    }

    pub(crate) fn blocked_until(&self) -> u64 {
        self.blocked_until
    }

    pub(crate) fn shorten_block(&mut self, end: u64) {
        self.blocked_until = self.blocked_until.min(end);
    }

    /// Moves a fixed window back to `now` after a large step back of the clock, as `fixed_window.lua` does.
    pub(crate) fn rewind(&mut self, now: u64, quota: Quota) {
        let step = self.written.saturating_sub(now);
        if let State::FixedWindow(window) = &mut self.state
            && step > quota.period_ms().max(MAX_CLOCK_SKEW_MS)
        {
            let count = window.used(self.written, &quota);
            *window = FixedWindow::default();
            window.take(now, quota, count, None);
            self.written = now;
            self.blocked_until = self.blocked_until.saturating_sub(step);
        }
    }

    pub(crate) fn unblock(&mut self) {
        self.blocked_until = 0;
    }

    pub(crate) fn peek(&self, now: u64, bounds: &Bounds, cost: u64) -> Reading {
        self.read(now, bounds, Some(cost))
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

    pub(crate) fn refund(&mut self, now: u64, bounds: &Bounds, units: u64, tag: u64, made: Option<Made>) {
        let at = self.write_at(now, bounds);
        with_meter!(&mut self.state, |meter| meter.refund(at, bounds.quota, units, tag, made));
    }

    /// Resets the usage and lifts the block, but keeps the history.
    pub(crate) fn restart(&mut self, now: u64) {
        self.written = self.written.max(now);
        self.blocked_until = 0;
        with_meter!(&mut self.state, |meter| meter.restart());
    }

    /// For a billing period, its history.
    pub(crate) fn history(&self) -> Option<&History> {
        if let State::Billing(history) = &self.state { Some(history) } else { None }
    }

    pub(crate) fn history_mut(&mut self) -> Option<&mut History> {
        if let State::Billing(history) = &mut self.state { Some(history) } else { None }
    }

    /// Whether the counter is equal to a new one, so that it can be forgotten.
    pub(crate) fn is_idle(&self, now: u64, period: u64) -> bool {
        now >= self.written.max(self.blocked_until)
            && with_meter!(&self.state, |meter| meter.is_idle(now, period))
    }

    /// Whether its windows end at a time of day, as those of a fixed window and of a billing period do.
    pub(crate) fn has_fixed_windows(&self) -> bool {
        matches!(self.state, State::FixedWindow(_) | State::Billing(_))
    }

    pub(crate) fn heap_size(&self) -> usize {
        with_meter!(&self.state, |meter| meter.heap_size())
    }

    fn read(&self, now: u64, bounds: &Bounds, cost: Option<u64>) -> Reading {
        let forgiven = self.forgiven(bounds);
        let time = self.time(now);
        with_meter!(&forgiven.as_ref().unwrap_or(self).state, |meter| meter.read(time, bounds, cost))
    }

    fn time(&self, now: u64) -> Time {
        Time { now, at: now.max(self.written), blocked: self.blocked(now) }
    }

    /// The counter with its debt cut to the cap in `bounds`, for the algorithms in which debt changes how fast usage
    /// falls. In a log or a fixed window it does not, because every unit ends at its own time.
    fn forgiven(&self, bounds: &Bounds) -> Option<Self> {
        let debt_cap = bounds.debt_cap?;
        let period = bounds.quota.period_ms();
        let state = match &self.state {
            State::Bucket(bucket) => State::Bucket(bucket.capped(self.written, period, debt_cap)),
            State::SlidingCounter(counts) => State::SlidingCounter(counts.capped(debt_cap)),
            State::Log(_) | State::FixedWindow(_) | State::Slots(_) | State::Billing(_) => return None,
        };
        Some(Self { state, ..*self })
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
}

impl Reading {
    /// The same reading once the admission of `cost` that it shows has been undone.
    pub(crate) fn given_back(self, quota: &Quota, cost: u64) -> Self {
        let undone = Self { credits_taken: 0, ..self };
        match quota.kind() {
            Kind::Rate(Algorithm::LeakyBucket) => undone,
            Kind::Rate(_) | Kind::Slots => {
                Self { remaining: self.remaining + cost, used: self.used.saturating_sub(cost), ..undone }
            }
            Kind::BillingPeriod { .. } => {
                let used = self.used.saturating_sub(cost.saturating_sub(self.credits_taken));
                let credits_spent = self.credits_spent.saturating_sub(self.credits_taken);
                let remaining = Balance { used, credits_spent }.remaining(quota);
                Self { remaining, used, credits_spent, ..undone }
            }
        }
    }
}
