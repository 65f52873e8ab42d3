//! An operator's block, which belongs to a limit's name. Each instance is judged by what it has read.

use std::time::Duration;

use super::INSTANCES;

#[derive(Debug, Default)]
pub struct Named {
    until: Duration,
    is_lifted: bool,
    /// Until when each instance is certain to hold it, and may hold it.
    holds: [Duration; INSTANCES],
    may_hold: [Duration; INSTANCES],
}

impl Named {
    pub fn block(&mut self, until: Duration) {
        (self.until, self.is_lifted, self.may_hold) = (until, false, [until; INSTANCES]);
    }

    pub fn lift(&mut self) {
        (self.is_lifted, self.holds) = (true, Default::default());
    }

    /// The instance has just read the live overrides.
    pub fn read(&mut self, at: usize) {
        let until = if self.is_lifted { Duration::ZERO } else { self.until };
        (self.holds[at], self.may_hold[at]) = (until, until);
    }

    pub fn restarted(&mut self, at: usize) {
        self.holds[at] = Duration::ZERO;
    }

    pub fn holds(&self, at: usize, now: Duration) -> bool {
        now < self.holds[at]
    }

    pub fn may_hold(&self, at: usize, now: Duration) -> bool {
        now < self.may_hold[at]
    }
}
