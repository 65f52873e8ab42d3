//! The six algorithms and the fair share of a bucket, as the manual defines them.

use std::collections::BTreeMap;

use super::{Algorithm, Quota, Tenant};

/// The refund tag for a refund of whatever was charged last.
pub const LATEST: u64 = 1 << 53;

/// What one key has used of a rate. Only the fields of the quota's algorithm are ever set.
#[derive(Clone, Debug, Default)]
pub struct Rate {
    /// The units of a log by the time at which they end, or the units of a window by its start.
    units: BTreeMap<u64, u64>,
    bucket: Bucket,
    /// What each tenant of a pool had used at its last change, and when that was.
    tenants: BTreeMap<u8, (f64, u64)>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Bucket {
    /// The units in the bucket times the period. It falls by `drain_rate` each millisecond.
    level: u64,
    drain_rate: u64,
    written: u64,
}

impl Rate {
    pub fn used(&self, quota: &Quota, now: u64) -> u64 {
        let debt_cap = quota.debt_cap.unwrap_or(u64::MAX);
        let elapsed = now % quota.period;
        let start = now - elapsed;
        let count = |start: u64| debt_cap.min(self.units.get(&start).copied().unwrap_or(0));
        let used = match quota.algorithm {
            Algorithm::SlidingWindow | Algorithm::SlidingLog => self.logged(now),
            Algorithm::SlidingCounter => {
                let fading = count(start - quota.period) * (quota.period - elapsed);
                count(start) + fading.div_ceil(quota.period)
            }
            Algorithm::FixedWindow => count(start),
            _ => self.level(quota, now).div_ceil(quota.period),
        };
        used.min(debt_cap)
    }

    /// Whether the counter itself has room, whatever the tenants' shares.
    pub fn has_room(&self, quota: &Quota, now: u64, cost: u64) -> bool {
        self.used(quota, now) + cost <= quota.burst
    }

    pub fn fits(&self, quota: &Quota, now: u64, cost: u64, tenant: Option<Tenant>) -> bool {
        self.has_room(quota, now, cost)
            && tenant.is_none_or(|tenant| self.is_within_share(quota, now, tenant))
    }

    /// The shortest wait after which the counter has room for a cost that could fit.
    pub fn wait(&self, quota: &Quota, now: u64, cost: u64) -> u64 {
        let mut too_early = 0;
        let mut late_enough = 1 << 24;
        if self.has_room(quota, now, cost) {
            return 0;
        }
        while late_enough - too_early > 1 {
            let middle = u64::midpoint(too_early, late_enough);
            if self.has_room(quota, now + middle, cost) {
                late_enough = middle;
            } else {
                too_early = middle;
            }
        }
        late_enough
    }

    /// How long a leaky bucket holds the next request back.
    pub fn delay(&self, quota: &Quota, now: u64) -> u64 {
        if quota.algorithm == Algorithm::LeakyBucket {
            self.level(quota, now).div_ceil(quota.limit)
        } else {
            0
        }
    }

    /// Counts the units whether or not they fit. Returns the refund tag by which a refund finds them.
    pub fn take(&mut self, quota: &Quota, now: u64, units: u64, tenant: Option<Tenant>) -> u64 {
        self.rewrite(quota, now);
        self.change_tenant(quota, now, tenant, units as f64);
        if quota.is_bucket() {
            self.bucket.level += units * quota.period;
            self.bucket.drain_rate = quota.limit;
            return now;
        }
        let refund_tag = match quota.algorithm {
            Algorithm::SlidingWindow | Algorithm::SlidingLog => self.end_of_new_entry(quota, now),
            _ => now - now % quota.period,
        };
        *self.units.entry(refund_tag).or_default() += units;
        refund_tag
    }

    pub fn refund(&mut self, quota: &Quota, now: u64, units: u64, refund_tag: u64, tenant: Option<Tenant>) {
        self.rewrite(quota, now);
        self.change_tenant(quota, now, tenant, -(units as f64));
        match quota.algorithm {
            Algorithm::LeakyBucket => {}
            Algorithm::TokenBucket => {
                // A pool takes back all that an estimate did not use, however late.
                let age = if tenant.is_some() { 0 } else { now.saturating_sub(refund_tag) };
                let returned = (units * quota.period).saturating_sub(age * self.bucket.drain_rate);
                self.bucket.level = self.bucket.level.saturating_sub(returned);
            }
            Algorithm::SlidingWindow | Algorithm::SlidingLog if refund_tag == LATEST => {
                let mut left = units;
                for logged in self.units.values_mut().rev() {
                    let taken = left.min(*logged);
                    *logged -= taken;
                    left -= taken;
                }
            }
            _ => {
                let refund_tag = if refund_tag == LATEST { now - now % quota.period } else { refund_tag };
                self.units.entry(refund_tag).and_modify(|counted| *counted = counted.saturating_sub(units));
            }
        }
        self.units.retain(|_, units| *units > 0);
    }

    /// Any write stores the counter without the debt that the quota forgives.
    pub fn rewrite(&mut self, quota: &Quota, now: u64) {
        self.bucket = Bucket { level: self.level(quota, now), written: now, ..self.bucket };
        if let (Algorithm::SlidingCounter, Some(debt_cap)) = (quota.algorithm, quota.debt_cap) {
            self.units.values_mut().for_each(|count| *count = debt_cap.min(*count));
        }
    }

    /// Forgets the counter's own usage, but not its tenants'.
    pub fn clear(&mut self) {
        self.units.clear();
        self.bucket = Bucket::default();
    }

    pub fn has_tenant(&self, tenant: u8) -> bool {
        self.tenants.contains_key(&tenant)
    }

    pub fn clear_tenant(&mut self, tenant: u8) {
        self.tenants.remove(&tenant);
    }

    /// What a tenant has lately used. It fades evenly, in the time that the bucket takes to refill.
    pub fn used_by(&self, quota: &Quota, now: u64, tenant: u8) -> f64 {
        let Some(&(units, written)) = self.tenants.get(&tenant) else { return 0.0 };
        let refill = (quota.burst * quota.period) as f64 / quota.limit as f64;
        units * (1.0 - (now - written) as f64 / refill).max(0.0)
    }

    fn is_within_share(&self, quota: &Quota, now: u64, tenant: Tenant) -> bool {
        let free = quota.burst as f64 - self.used(quota, now) as f64;
        let spare = (free - quota.burst as f64 / 4.0).max(0.0);
        self.used_by(quota, now, tenant.id) <= f64::from(tenant.weight) * 2.0 * spare
    }

    fn change_tenant(&mut self, quota: &Quota, now: u64, tenant: Option<Tenant>, units: f64) {
        if let Some(tenant) = tenant {
            let used = (self.used_by(quota, now, tenant.id) + units).max(0.0);
            self.tenants.insert(tenant.id, (used, now));
        }
    }

    fn logged(&self, now: u64) -> u64 {
        self.units.range(now + 1..).map(|(_, units)| units).sum()
    }

    fn end_of_new_entry(&self, quota: &Quota, now: u64) -> u64 {
        let is_large = quota.algorithm == Algorithm::SlidingWindow && quota.limit > 64;
        let is_in_debt = self.logged(now) > quota.limit;
        let step = if is_large || is_in_debt { quota.period.div_ceil(64) } else { 1 };
        let newest = self.units.keys().next_back().copied().unwrap_or(0);
        newest.max(now.next_multiple_of(step) + quota.period)
    }

    fn level(&self, quota: &Quota, now: u64) -> u64 {
        let Bucket { level, drain_rate, written } = self.bucket;
        let capped = quota.debt_cap.map_or(level, |debt_cap| level.min(debt_cap * quota.period));
        capped.saturating_sub((now - written) * drain_rate)
    }
}
