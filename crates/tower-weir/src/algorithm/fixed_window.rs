use super::meter::{Meter, Taken};
use crate::quota::{MAX_UNITS, Quota};

#[derive(Debug, Default)]
pub(super) struct FixedWindow {
    start: u64,
    count: u64,
}

impl Meter for FixedWindow {
    fn used(&self, at: u64, period: u64) -> u64 {
        if at < self.start + period { self.count } else { 0 }
    }

    fn wait(&self, at: u64, period: u64, _target: u64) -> u64 {
        period - at % period
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken {
        let period = quota.period_ms();
        self.count = (self.used(at, period) + units).min(MAX_UNITS);
        self.start = at - at % period;
        Taken { mark: self.start, delay: 0 }
    }

    fn refund(&mut self, _at: u64, _quota: Quota, units: u64, mark: u64) {
        if mark == self.start {
            self.count = self.count.saturating_sub(units);
        }
    }
}
