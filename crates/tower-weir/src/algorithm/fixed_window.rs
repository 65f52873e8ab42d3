use super::meter::{LATEST, Meter, Taken};
use crate::model::{MAX_UNITS, Quota};

#[derive(Debug, Default)]
pub(super) struct FixedWindow {
    /// The count applies to any window that had started by this time.
    written: u64,
    count: u64,
    kept_until: u64,
}

impl Meter for FixedWindow {
    fn is_idle(&self, at: u64, _period: u64) -> bool {
        self.count == 0 || at >= self.kept_until
    }

    fn used(&self, at: u64, quota: &Quota) -> u64 {
        if quota.window(at).start <= self.written { self.count } else { 0 }
    }

    fn wait(&self, at: u64, quota: &Quota, _target: u64) -> u64 {
        quota.window(at).end - at
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken {
        let window = quota.window(at);
        *self = Self {
            written: at,
            count: (self.used(at, &quota) + units).min(MAX_UNITS),
            kept_until: window.end,
        };
        Taken { mark: window.start, delay: 0 }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, mark: u64) {
        if [self.take(at, quota, 0).mark, LATEST].contains(&mark) {
            self.count = self.count.saturating_sub(units);
        }
    }
}
