use super::meter::{Meter, Taken};
use crate::model::{Algorithm, MAX_DRAIN_MS, MAX_UNITS, Made, Quota};

/// `token-bucket` and `leaky-bucket`. The bucket is empty at `empty_at + fraction / rate`, where
/// `rate` is the limit at the last admission.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    empty_at: u64,
    fraction: u64,
    rate: u64,
}

impl Default for Bucket {
    fn default() -> Self {
        Self { empty_at: 0, fraction: 0, rate: 1 }
    }
}

impl Bucket {
    /// The bucket as if it had held at most `debt_cap` units when it was `written`. Capping its present level would be
    /// wrong, because the level would then stay at the cap until all the debt had drained.
    pub(super) fn capped(mut self, written: u64, period: u64, debt_cap: u64) -> Self {
        self.set(written, self.level(written).min(times(debt_cap, period)));
        self
    }

    /// The level times the period, which is a whole number and falls by `rate` each millisecond.
    fn level(&self, at: u64) -> u128 {
        let drain = self.empty_at.checked_sub(at);
        drain.map_or(0, |drain| times(drain, self.rate) + u128::from(self.fraction))
    }

    fn set(&mut self, at: u64, level: u128) {
        let level = level.min(times(MAX_DRAIN_MS, self.rate));
        self.empty_at = at + (level / u128::from(self.rate)) as u64;
        self.fraction = (level % u128::from(self.rate)) as u64;
    }
}

impl Meter for Bucket {
    fn is_idle(&self, at: u64, _period: u64) -> bool {
        self.level(at) == 0
    }

    fn used(&self, at: u64, quota: &Quota) -> u64 {
        self.level(at).div_ceil(quota.period_ms().into()).min(MAX_UNITS.into()) as u64
    }

    fn wait(&self, at: u64, quota: &Quota, target: u64) -> u64 {
        (self.level(at) - times(target, quota.period_ms())).div_ceil(self.rate.into()) as u64
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64, _made: Option<Made>) -> Taken {
        let level = self.level(at);
        self.rate = quota.limit();
        self.set(at, level + times(units, quota.period_ms()));
        let leaky = quota.algorithm() == Algorithm::LeakyBucket;
        Taken {
            refund_tag: at,
            delay: if leaky { level.div_ceil(self.rate.into()) as u64 } else { 0 },
            credits: 0,
        }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, refund_tag: u64, _made: Option<Made>) {
        // A leaky bucket refunds nothing, because later requests have already been scheduled behind the charge.
        if quota.algorithm() == Algorithm::TokenBucket {
            let drained = times(at.saturating_sub(refund_tag), self.rate);
            let returned = times(units, quota.period_ms()).saturating_sub(drained);
            self.set(at, self.level(at).saturating_sub(returned));
        }
    }
}

fn times(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}
