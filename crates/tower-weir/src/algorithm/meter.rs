//! What each algorithm has to provide.

use super::reading::Reading;
use crate::model::{Bounds, Made, Quota};

pub(super) const LATEST: u64 = Reading::LATEST;

/// One algorithm's state for one key. Times are milliseconds, and `at` never goes back.
pub(super) trait Meter {
    /// The units that count at `at`, rounded up.
    fn used(&self, at: u64, quota: &Quota) -> u64;

    /// How long until `used`, which is above `target`, is down to it.
    fn wait(&self, at: u64, quota: &Quota, target: u64) -> u64;

    /// Whether the state can be forgotten, under any quota with this `period`.
    fn is_idle(&self, at: u64, period: u64) -> bool;

    /// Counts `units`, whether or not they fit. Only a meter with a history uses the time at which they were `made`.
    fn take(&mut self, at: u64, quota: Quota, units: u64, made: Option<Made>) -> Taken;

    /// Returns `units` of the charge that was given `refund_tag`, as far as they still count.
    fn refund(&mut self, at: u64, quota: Quota, units: u64, refund_tag: u64, made: Option<Made>);

    /// Whether a key that is not blocked has room for `cost`.
    fn fits(&self, time: Time, bounds: &Bounds, cost: u64) -> bool {
        let quota = &bounds.quota;
        quota.could_fit(cost) && bounds.cap_debt(self.used(time.at, quota)) + cost <= quota.burst()
    }

    /// Reads the counter. If a `cost` is given, the reading also says how long that cost has to wait.
    fn read(&self, time: Time, bounds: &Bounds, cost: Option<u64>) -> Reading {
        let Time { now, at, blocked } = time;
        let quota = &bounds.quota;
        let used = bounds.cap_debt(self.used(at, quota));
        let wait_for = |units: u64| match quota.burst() - units {
            target if used > target => blocked.max(at - now + self.wait(at, quota, target)),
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

    /// Resets the usage of a meter that keeps a history. Any other is deleted instead.
    fn restart(&mut self) {}

    fn heap_size(&self) -> usize {
        0
    }
}

/// The moment at which a counter is read.
#[derive(Clone, Copy)]
pub(super) struct Time {
    pub(super) now: u64,
    /// The counter's own time, which is ahead of `now` after the clock has stepped back.
    pub(super) at: u64,
    /// How long the key stays blocked.
    pub(super) blocked: u64,
}

#[derive(Default)]
pub(super) struct Taken {
    /// Tells a refund where the units went.
    pub(super) refund_tag: u64,
    pub(super) delay: u64,
    /// How many of the units were paid with credits.
    pub(super) credits: u64,
}

/// `a * b / c`, rounded down, for results that are known to fit.
pub(super) fn muldiv(a: u64, b: u64, c: u64) -> u64 {
    (u128::from(a) * u128::from(b) / u128::from(c)) as u64
}
