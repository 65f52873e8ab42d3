//! A tenant's share of a pool, as a dynamic threshold (Choudhury and Hahne, 1998). A request must fit the pool, and
//!
//! ```text
//! what the tenant uses, before this request  ≤  its weight × a factor × what the pool has to spare
//! ```
//!
//! So the busier the pool, the less any one tenant may use, and there is no list of tenants.
//!
//! A slot is not given back until its request ends. So the last slots of a pool, the square root of their number, go only to
//! tenants that hold none. They are not spare either. If they were, every share would still be large when only they were
//! left, and weights would have no effect.

use super::{reading::Reading, slots::RETRY_MS};
use crate::model::{MAX_UNITS, Quota};

/// One tenant's counter: the slots that it holds, or its recent use of a bucket. Recent use falls evenly from its
/// last change, and reaches zero in the time that the bucket takes to refill.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Holding {
    units: f64,
    written: u64,
}

/// What a tenant uses of a pool at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portion {
    pub(crate) used: f64,
    /// The milliseconds until the usage has fallen to zero. The usage of slots does not fall with time.
    pub(crate) fades_in: f64,
    pub(crate) weight: u32,
}

impl Holding {
    pub(crate) fn portion(self, now: u64, quota: &Quota, weight: u32) -> Portion {
        if quota.is_concurrent() {
            return Portion { used: self.units, fades_in: 0.0, weight };
        }
        let refill = quota.burst() as f64 * quota.period_ms() as f64 / quota.limit().max(1) as f64;
        let age = now.saturating_sub(self.written) as f64;
        let used = if age < refill { self.units * (1.0 - age / refill) } else { 0.0 };
        Portion { used, fades_in: (refill - age).max(0.0), weight }
    }

    /// The `units` are negative for a refund.
    pub(crate) fn add(&mut self, now: u64, quota: &Quota, units: f64) {
        let units = (self.portion(now, quota, 1).used + units).clamp(0.0, MAX_UNITS as f64);
        *self = Self { units, written: self.written.max(now) };
    }

    /// The time from which this counter is equal to a new one, so that it can be forgotten.
    pub(crate) fn idle_from(self, quota: &Quota) -> u64 {
        match self.units > 0.0 {
            true if quota.is_concurrent() => u64::MAX,
            true => self.written.saturating_add(self.portion(self.written, quota, 1).fades_in.ceil() as u64),
            false => 0,
        }
    }
}

impl Portion {
    /// Whether a request of this `cost` is within the share, while the pool has so much `free`.
    pub(crate) fn allows(self, quota: &Quota, free: u64, cost: u64) -> bool {
        self.used <= self.threshold(quota, free, cost)
    }

    /// The `pool`'s reading as the tenant sees it. The store supplies whether the tenant `is_over_share`, because
    /// only the store knows what waiters have claimed.
    pub(crate) fn reading(self, pool: Reading, quota: &Quota, is_over_share: bool) -> Reading {
        // Each unit that the tenant takes raises its usage, and lowers its threshold.
        let room = self.threshold(quota, pool.remaining, 1) - self.used;
        let step = 1.0 + factor(quota) * f64::from(self.weight);
        let remaining = if room < 0.0 { 0 } else { pool.remaining.min(1 + (room / step) as u64) };
        let wait = if is_over_share || room < 0.0 { self.wait(quota, &pool) } else { 0 };
        Reading {
            remaining,
            used: self.used.ceil() as u64,
            reset: pool.reset.max(wait),
            retry: if is_over_share { pool.retry.max(wait) } else { pool.retry },
            is_over_share: is_over_share && pool.fits(),
            ..pool
        }
    }

    /// A quarter of a bucket is never spare, so that a quiet tenant's large request finds room.
    fn threshold(self, quota: &Quota, free: u64, cost: u64) -> f64 {
        let kept = match quota.is_concurrent() {
            // The last slot that the request takes still counts as spare, so that it can take the last that is not reserved.
            true => (quota.burst().isqrt() + cost) as f64 - 1.0,
            false => quota.burst() as f64 / 4.0,
        };
        f64::from(self.weight) * factor(quota) * (free as f64 - kept).max(0.0)
    }

    /// How long until the tenant is within its share, if nobody uses the `pool` meanwhile.
    fn wait(self, quota: &Quota, pool: &Reading) -> u64 {
        if quota.is_concurrent() {
            return RETRY_MS;
        }
        let level = match pool {
            Reading { blocked: 1.., used, .. } => *used,
            Reading { remaining: 0, used, .. } => quota.burst().max(*used),
            Reading { remaining, .. } => quota.burst().saturating_sub(*remaining),
        };
        let is_within = |after: u64| {
            let drained = (after as f64 * quota.limit() as f64 / quota.period_ms() as f64) as u64;
            let faded = Self { used: self.used * (1.0 - after as f64 / self.fades_in), ..self };
            faded.allows(quota, quota.burst().saturating_sub(level.saturating_sub(drained)), 1)
        };
        let mut early = 0;
        let mut late = (self.fades_in.ceil() as u64).min(1 << 53);
        while early < late {
            let middle = early.midpoint(late);
            (early, late) = if is_within(middle) { (early, middle) } else { (middle + 1, late) };
        }
        // One millisecond is added, because the store may round differently.
        late + 1
    }
}

fn factor(quota: &Quota) -> f64 {
    if quota.is_concurrent() { 6.0 } else { 2.0 }
}
