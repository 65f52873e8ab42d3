//! The leases that this instance holds on one counter, and when to buy the next.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use super::{demand::Demand, units::Lease};
use crate::{
    algorithm::Reading,
    model::{Charge, Now, Quota},
    store::table::Expiring,
};

/// A lease is at most this fraction of what Redis has left, so that instances share the end of a quota.
pub(super) const SHARE: u64 = 8;

/// The longest that a lease lasts, in milliseconds.
pub(super) fn term(quota: Quota) -> u64 {
    (quota.period_ms() / 10).min(1000)
}

pub(super) struct Stock {
    /// The leases are of this quota. A changed one starts afresh.
    quota: Quota,
    /// Oldest first.
    leases: Vec<Arc<Lease>>,
    demand: Demand,
    /// No lease is ordered before this time, as one is on its way or was just refused.
    next_order: u64,
    /// Shared with the orders that are on their way.
    cancelled: Arc<AtomicBool>,
}

/// A lease to buy.
pub(super) struct Order {
    pub(super) units: u64,
    /// What Redis had left after the latest lease, if that is still held.
    pub(super) remaining: Option<u64>,
    cancelled: Arc<AtomicBool>,
}

impl Order {
    /// Whether the counter has been reset since the order was made.
    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(SeqCst)
    }
}

impl Expiring for Stock {
    fn is_stale(&self, now: Now) -> bool {
        let now = now.steady;
        self.demand.is_over(now)
            && now >= self.next_order
            && self.leases.iter().all(|lease| lease.ends <= now)
    }
}

impl Stock {
    pub(super) fn new(quota: Quota, now: u64) -> Self {
        let demand = Demand::new(now, term(quota) / 4);
        Self { quota, leases: Vec::new(), demand, next_order: 0, cancelled: Arc::default() }
    }

    /// Pays `charge` from a lease, if one covers it.
    pub(super) fn spend(&mut self, charge: &Charge, now: u64) -> Option<(Reading, Arc<Lease>)> {
        if self.quota != charge.quota() {
            *self = Self { cancelled: self.cancelled.clone(), ..Self::new(charge.quota(), now) };
        }
        self.leases.retain(|lease| lease.is_open(now));
        self.demand.count(now, charge.cost);

        let lease = self.leases.iter().find(|lease| lease.take(charge.cost))?;
        let latest = self.leases.last()?;
        let in_redis = latest.reading.aged(now - latest.starts);
        let held: u64 = self.leases.iter().map(|lease| lease.left()).sum();
        Some((
            Reading {
                remaining: in_redis.remaining + held,
                used: in_redis.used.saturating_sub(held),
                mark: lease.reading.mark,
                ..in_redis
            },
            lease.clone(),
        ))
    }

    /// Orders half a term's demand when a busy key is running low. It is low when the leases that will
    /// still be open in a quarter of a term hold less than half of such an order.
    pub(super) fn order(&mut self, now: u64) -> Option<Order> {
        let (units, term) = (self.demand.if_busy()?.saturating_mul(2), term(self.quota));
        let latest = self.leases.last();
        let remaining = latest.map(|lease| lease.reading.remaining);
        let lasting = self.leases.iter().filter(|lease| lease.ends > now + term / 4);
        let held: u64 = lasting.map(|lease| lease.left()).sum();
        let is_low = held <= units.min(remaining.map_or(u64::MAX, |left| left / SHARE)) / 2;
        // If the end of a fixed window cut the latest lease short, a new one would end no later.
        let ends_with_window =
            latest.is_some_and(|lease| lease.ends - lease.starts < term && lease.left() > units / 2);
        if now < self.next_order || !is_low || ends_with_window {
            return None;
        }
        // The order's result sets this again. The second only passes if that never comes.
        self.next_order = now + 1000;
        Some(Order { units, remaining, cancelled: self.cancelled.clone() })
    }

    /// Takes in the result of an order that was made under `quota`.
    pub(super) fn receive(&mut self, lease: Option<Arc<Lease>>, quota: Quota, now: u64) {
        let usable = lease.filter(|lease| lease.ends > now && self.quota == quota);
        self.next_order = if usable.is_some() { now } else { now + term(self.quota) / 4 };
        self.leases.extend(usable);
    }

    /// Drops the leases and the orders without a refund, because the count that paid for them is gone.
    pub(super) fn cancel(&mut self) {
        std::mem::take(&mut self.cancelled).store(true, SeqCst);
        self.next_order = 0;
        for lease in self.leases.drain(..) {
            lease.close();
        }
    }
}
