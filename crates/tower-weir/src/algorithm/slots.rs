use super::meter::{Meter, Taken};
use crate::model::{Made, Quota};

/// Nobody knows when a slot will be free, so a client is told to try again after this long.
pub(super) const RETRY_MS: u64 = 1000;

/// Requests in flight. In memory there is one instance, whose slots cannot outlive it, so nothing expires.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slots {
    held: u64,
}

impl Meter for Slots {
    fn is_idle(&self, _at: u64, _period: u64) -> bool {
        self.held == 0
    }

    fn used(&self, _at: u64, _quota: &Quota) -> u64 {
        self.held
    }

    fn wait(&self, _at: u64, _quota: &Quota, _target: u64) -> u64 {
        RETRY_MS
    }

    fn take(&mut self, _at: u64, _quota: Quota, units: u64, _made: Option<Made>) -> Taken {
        self.held += units;
        Taken::default()
    }

    fn refund(&mut self, _at: u64, _quota: Quota, units: u64, _refund_tag: u64, _made: Option<Made>) {
        self.held = self.held.saturating_sub(units);
    }
}
