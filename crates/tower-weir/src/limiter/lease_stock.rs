//! The leases that an instance holds for one counter, and the demand by which it orders more.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;

use crate::{
    algorithm::Reading,
    model::{Charge, Now, Quota},
    store::table::Expiring,
};

/// A lease is at most this fraction of what Redis has left, so that instances share the end of a quota.
pub(super) const LEASE_DIVISOR: u64 = 8;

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
                refund_tag: lease.reading.refund_tag,
                ..in_redis
            },
            lease.clone(),
        ))
    }

    /// Orders half a term's demand when a busy key is running low. It is low when the leases that will
    /// still be open in a quarter of a term hold less than half of such an order.
    pub(super) fn order(&mut self, now: u64) -> Option<Order> {
        let units = self.demand.if_busy()?.saturating_mul(2);
        let term = term(self.quota);
        let latest = self.leases.last();
        let remaining = latest.map(|lease| lease.reading.remaining);
        let lasting = self.leases.iter().filter(|lease| lease.ends > now + term / 4);
        let held: u64 = lasting.map(|lease| lease.left()).sum();
        let is_low = held <= units.min(remaining.map_or(u64::MAX, |left| left / LEASE_DIVISOR)) / 2;
        // If the end of a fixed window cut the latest lease short, a new one would end no later.
        let ends_with_window =
            latest.is_some_and(|lease| lease.ends - lease.starts < term && lease.left() > units / 2);
        if now < self.next_order || !is_low || ends_with_window {
            return None;
        }
        // The order's result replaces this time. The delay of one second only matters if no result ever comes.
        self.next_order = now + 1000;
        Some(Order { units, remaining, cancelled: self.cancelled.clone() })
    }

    /// Takes in the result of an order that was made under `quota`.
    pub(super) fn receive(&mut self, lease: Option<Arc<Lease>>, quota: Quota, now: u64) {
        let usable = lease.filter(|lease| lease.ends > now && self.quota == quota);
        self.next_order = if usable.is_some() { now } else { now + term(self.quota) / 4 };
        self.leases.extend(usable);
    }

    /// Stops spending the leases and the orders, because the count that paid for them is reset. Only a billing period still
    /// gets its refund, as its history stays for the invoice.
    pub(super) fn cancel(&mut self) {
        std::mem::take(&mut self.cancelled).store(true, SeqCst);
        self.next_order = 0;
        for lease in self.leases.drain(..).filter(|_| !self.quota.is_billing_period()) {
            lease.close();
        }
    }
}

pub(crate) struct Lease {
    /// `None` once the lease has ended.
    left: Mutex<Option<u64>>,
    /// The counter as Redis reported it after granting the lease.
    pub(super) reading: Reading,
    pub(super) starts: u64,
    pub(super) ends: u64,
}

impl Lease {
    pub(super) fn new(units: u64, reading: Reading, starts: u64, ends: u64) -> Self {
        Self { left: Mutex::new(Some(units)), reading, starts, ends }
    }

    pub(super) fn is_open(&self, now: u64) -> bool {
        (self.starts..self.ends).contains(&now) && self.left.lock().is_some()
    }

    pub(super) fn left(&self) -> u64 {
        self.left.lock().unwrap_or(0)
    }

    /// Spends `units` if the lease has so many.
    pub(super) fn take(&self, units: u64) -> bool {
        match &mut *self.left.lock() {
            Some(left) if *left >= units => {
                *left -= units;
                true
            }
            _ => false,
        }
    }

    /// Takes back spent units, unless the lease has ended.
    pub(crate) fn put_back(&self, units: u64) -> bool {
        let Some(left) = &mut *self.left.lock() else { return false };
        *left += units;
        true
    }

    /// Ends the lease, and gives the units that were not spent.
    pub(super) fn close(&self) -> u64 {
        self.left.lock().take().unwrap_or(0)
    }
}

/// Fewer requests than this in a sample make a quiet key.
const BUSY: u64 = 4;

/// Recent demand on one counter, in two consecutive samples.
pub(super) struct Demand {
    length: u64,
    starts: u64,
    current: Sample,
    previous: Sample,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    requests: u64,
    units: u64,
}

impl Demand {
    pub(super) fn new(now: u64, length: u64) -> Self {
        Self { length, starts: now, current: Sample::default(), previous: Sample::default() }
    }

    pub(super) fn count(&mut self, now: u64, units: u64) {
        if self.is_over(now) {
            *self = Self::new(now, self.length);
        } else if now >= self.starts + self.length {
            self.starts += self.length;
            self.previous = std::mem::take(&mut self.current);
        }
        self.current.requests += 1;
        self.current.units = self.current.units.saturating_add(units);
    }

    /// The units asked for in one sample's time, unless the key is quiet.
    pub(super) fn if_busy(&self) -> Option<u64> {
        let busy = [self.current, self.previous].into_iter().filter(|sample| sample.requests >= BUSY);
        busy.map(|sample| sample.units).max()
    }

    pub(super) fn is_over(&self, now: u64) -> bool {
        !(self.starts..self.starts + 2 * self.length).contains(&now)
    }
}
