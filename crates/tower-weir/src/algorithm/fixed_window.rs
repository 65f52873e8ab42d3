use super::meter::{LATEST, Meter, Taken};
use crate::model::{MAX_UNITS, Made, Quota};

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

    fn take(&mut self, at: u64, quota: Quota, units: u64, _made: Option<Made>) -> Taken {
        let window = quota.window(at);
        *self = Self {
            written: at,
            count: (self.used(at, &quota) + units).min(MAX_UNITS),
            kept_until: window.end,
        };
        Taken { refund_tag: window.start, ..Taken::default() }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, refund_tag: u64, _made: Option<Made>) {
        if [self.take(at, quota, 0, None).refund_tag, LATEST].contains(&refund_tag) {
            self.count = self.count.saturating_sub(units);
        }
    }
}
