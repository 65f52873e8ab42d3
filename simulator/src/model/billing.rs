//! A billing period. A run crosses at most one window boundary, so there are two windows: 0 before it, and 1 after it.

use super::Quota;

const MINUTE: u64 = 60_000;

/// How a key stands in one window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Balance {
    /// This leaves out what credits paid.
    pub used: u64,
    pub credits_spent: u64,
}

impl Balance {
    pub fn available(self, quota: &Quota) -> u64 {
        (quota.limit + quota.overage).saturating_sub(self.used) + self.credits_left(quota)
    }

    /// What is left without the overage.
    pub fn remaining(self, quota: &Quota) -> u64 {
        quota.limit.saturating_sub(self.used) + self.credits_left(quota)
    }

    /// A charge takes from the limit, then from the credits, and then from the overage.
    pub fn charged(self, quota: &Quota, units: u64) -> Self {
        let beyond_limit = units.saturating_sub(quota.limit.saturating_sub(self.used));
        let credits = beyond_limit.min(self.credits_left(quota));
        Self { used: self.used + units - credits, credits_spent: self.credits_spent + credits }
    }

    /// How many credits a refund gives back. It undoes the overage, then the credits that the window has spent, and then the
    /// limit.
    pub fn credits_refunded(self, quota: &Quota, units: u64, spent_in_window: u64) -> u64 {
        units.saturating_sub(self.used.saturating_sub(quota.limit)).min(spent_in_window)
    }

    fn credits_left(self, quota: &Quota) -> u64 {
        quota.credits.saturating_sub(self.credits_spent)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Billing {
    windows: [Window; 2],
    credits_spent: u64,
}

#[derive(Clone, Debug, Default)]
struct Window {
    /// In the order of their first units.
    buckets: Vec<UsageBucket>,
    credits_spent: u64,
}

/// The units of up to a minute. Their times decide whether a refund comes off units from before a reset or after it.
#[derive(Clone, Debug)]
struct UsageBucket {
    first: u64,
    last: u64,
    units: u64,
    is_reset: bool,
}

impl Billing {
    pub fn balance(&self, window: usize) -> Balance {
        let counted = self.windows[window].buckets.iter().filter(|bucket| !bucket.is_reset);
        Balance { used: counted.map(|bucket| bucket.units).sum(), credits_spent: self.credits_spent }
    }

    /// The units on the invoice, which a reset does not change.
    pub fn invoiced(&self, window: usize) -> u64 {
        self.windows[window].buckets.iter().map(|bucket| bucket.units).sum()
    }

    pub fn credits_spent(&self) -> u64 {
        self.credits_spent
    }

    /// Takes units that were used from the time `first` to the time `last`.
    pub fn take(&mut self, quota: &Quota, window: usize, units: u64, [first, last]: [u64; 2]) {
        let before = self.balance(window);
        let after = before.charged(quota, units);
        self.credits_spent = after.credits_spent;
        let Window { buckets, credits_spent } = &mut self.windows[window];
        *credits_spent += after.credits_spent - before.credits_spent;

        let units = after.used - before.used;
        let place = buckets.partition_point(|bucket| bucket.first <= first);
        match buckets[..place].last_mut() {
            _ if units == 0 => {}
            Some(earlier)
                if !earlier.is_reset && earlier.first / MINUTE == earlier.last.max(last) / MINUTE =>
            {
                earlier.units += units;
                earlier.last = earlier.last.max(last);
            }
            _ => buckets.insert(place, UsageBucket { first, last, units, is_reset: false }),
        }
    }

    /// Gives back units that were used at this `time`. Returns how many of them the window did not have.
    pub fn refund(&mut self, quota: &Quota, window: usize, units: u64, time: u64) -> u64 {
        let credits = self.balance(window).credits_refunded(quota, units, self.windows[window].credits_spent);
        self.credits_spent -= credits;
        let Window { buckets, credits_spent } = &mut self.windows[window];
        *credits_spent -= credits;

        let started = buckets.partition_point(|bucket| bucket.first <= time);
        let holding = buckets[..started].iter().rposition(|bucket| bucket.last >= time);
        let (earlier, later) = buckets.split_at_mut(holding.map_or(started, |index| index + 1));
        let mut left = units - credits;
        for bucket in earlier.iter_mut().rev().chain(later) {
            let taken = left.min(bucket.units);
            bucket.units -= taken;
            left -= taken;
        }
        buckets.retain(|bucket| bucket.units > 0);
        left
    }

    pub fn reset(&mut self) {
        for window in &mut self.windows {
            window.buckets.iter_mut().for_each(|bucket| bucket.is_reset = true);
        }
    }
}
