//! Tells a silent Redis from a process that was not running.
//!
//! A deadline that has passed proves nothing about Redis: the reply may have been waiting in the socket while this
//! process was paused or short of CPU. So the waiter checks the clock many times within one deadline. The time
//! between two punctual checks counts as Redis's silence. When a check comes late, the delay counts as a stall of
//! this process.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::StoreError,
    store::redis::failure::{overloaded, timed_out},
};

const CHECKS_PER_DEADLINE: u32 = 16;
/// tokio's timers round up to this.
const TIMER_STEP: Duration = Duration::from_millis(1);

pub(crate) struct Silence {
    timeout: Duration,
    last_check: Instant,
    witnessed: Duration,
}

impl Silence {
    pub(crate) fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, last_check: now, witnessed: Duration::ZERO }
    }

    /// Counts the time since the last check as silence, except for any stall. Returns the length of that stall.
    pub(crate) fn check(&mut self, now: Instant) -> Duration {
        let gap = now.saturating_duration_since(self.last_check);
        let is_late = gap > 2 * (self.interval() + TIMER_STEP);
        // A late check still counts for one interval. Otherwise a process that is always short of CPU would never
        // notice a real outage.
        let running = if is_late { self.interval() } else { gap };
        self.witnessed += running;
        self.last_check = now;
        gap - running
    }

    /// Redis has answered or has no call to answer, so the silence starts again from zero.
    pub(super) fn restart(&mut self, at: Instant) {
        *self = Self::new(self.timeout, at);
    }

    pub(crate) fn next_check(&self) -> Instant {
        self.last_check + self.interval()
    }

    /// For how many whole deadlines Redis has been silent.
    pub(super) fn deadlines(&self) -> u128 {
        if self.witnessed < self.timeout { 0 } else { self.witnessed.as_nanos() / self.timeout.as_nanos() }
    }

    /// The error for a job whose deadline has passed. Redis is to blame only if it was silent for half
    /// of a deadline. Otherwise the time went to a queue or a stall, and that must not open the gate.
    pub(crate) fn blame(&self, server: &str) -> StoreError {
        if self.witnessed >= self.timeout / 2 { timed_out(server) } else { overloaded(server) }
    }

    fn interval(&self) -> Duration {
        (self.timeout / CHECKS_PER_DEADLINE).max(TIMER_STEP)
    }
}
