use super::meter::{LATEST, Meter, Taken, muldiv};
use crate::model::{MAX_UNITS, Made, Quota};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SlidingCounter {
    start: u64,
    current: u64,
    previous: u64,
}

impl SlidingCounter {
    pub(super) fn capped(self, debt_cap: u64) -> Self {
        Self { current: self.current.min(debt_cap), previous: self.previous.min(debt_cap), ..self }
    }

    /// The counts as seen from the window that holds `at`.
    fn advanced(self, at: u64, period: u64) -> Self {
        let start = at - at % period;
        match (start - self.start) / period {
            0 => self,
            1 => Self { start, current: 0, previous: self.current },
            _ => Self { start, current: 0, previous: 0 },
        }
    }
}

impl Meter for SlidingCounter {
    fn is_idle(&self, at: u64, period: u64) -> bool {
        let Self { current, previous, .. } = self.advanced(at, period);
        current + previous == 0
    }

    fn used(&self, at: u64, quota: &Quota) -> u64 {
        let period = quota.period_ms();
        let Self { start, current, previous } = self.advanced(at, period);
        current + previous - muldiv(previous, at - start, period)
    }

    fn wait(&self, at: u64, quota: &Quota, target: u64) -> u64 {
        let period = quota.period_ms();
        let Self { start, current, previous } = self.advanced(at, period);
        let left = start + period - at;
        match target.checked_sub(current) {
            Some(room) => left - muldiv(room, period, previous),
            None => left + period - muldiv(target, period, current),
        }
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64, _made: Option<Made>) -> Taken {
        *self = self.advanced(at, quota.period_ms());
        self.current = (self.current + units).min(MAX_UNITS);
        Taken { refund_tag: self.start, ..Taken::default() }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, refund_tag: u64, _made: Option<Made>) {
        *self = self.advanced(at, quota.period_ms());
        if refund_tag == self.start || refund_tag == LATEST {
            self.current = self.current.saturating_sub(units);
        } else if refund_tag + quota.period_ms() == self.start {
            self.previous = self.previous.saturating_sub(units);
        }
    }
}
