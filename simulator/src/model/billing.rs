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
    credits_peak: u64,
    /// Oldest first.
    losses: Vec<RestoredLoss>,
}

/// What an instance says about a count that it restores.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Restoration {
    pub credits: u64,
    pub whole_ms_ago: u64,
    pub is_from_before: bool,
    pub is_eviction: bool,
}

#[derive(Clone, Debug, Default)]
struct RestoredLoss {
    window: usize,
    counted_at: u64,
    restored_at: u64,
    survived: Balance,
    missing: Balance,
    is_reset: bool,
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
        let used = counted.map(|bucket| bucket.units).sum::<u64>() + self.restored_by(window, u64::MAX);
        Balance { used, credits_spent: self.credits_spent }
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
        self.credits_peak = self.credits_peak.max(after.credits_spent);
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
        let mut left = units - credits;
        if self.restored_by(window, u64::MAX) > 0 && self.used_by(window, time) == 0 {
            for loss in self.losses.iter_mut().filter(|loss| loss.window == window && loss.counted_at >= time)
            {
                let taken = left.min(loss.missing.used);
                loss.missing.used -= taken;
                left -= taken;
            }
        }
        let Window { buckets, credits_spent } = &mut self.windows[window];
        *credits_spent -= credits;

        let started = buckets.partition_point(|bucket| bucket.first <= time);
        let holding = buckets[..started].iter().rposition(|bucket| bucket.last >= time);
        let (earlier, later) = buckets.split_at_mut(holding.map_or(started, |index| index + 1));
        for bucket in earlier.iter_mut().rev().chain(later) {
            let taken = left.min(bucket.units);
            bucket.units -= taken;
            left -= taken;
        }
        buckets.retain(|bucket| bucket.units > 0);
        left
    }

    /// Takes in the `units` that a window had at the time `counted_at`. `written` is when the key last changed. Returns
    /// whether this changes it.
    pub fn restore(
        &mut self,
        window: usize,
        units: u64,
        restoration: Restoration,
        [counted_at, written, now]: [u64; 3],
    ) -> bool {
        let Restoration { credits, whole_ms_ago, is_from_before, is_eviction } = restoration;
        if !self.losses.iter().any(|loss| loss.restored_at > counted_at) {
            let used = self.used_by(window, counted_at) + self.restored_by(window, counted_at);
            let is_intact = (counted_at..now - whole_ms_ago).contains(&written) || is_eviction && used > 0;
            if is_intact || units <= used && credits <= self.credits_peak {
                return false;
            }
            let survived = Balance { used, credits_spent: self.credits_spent };
            self.losses.push(RestoredLoss {
                restored_at: now.max(counted_at + 1),
                survived,
                ..RestoredLoss::default()
            });
        }
        let loss = self.losses.iter_mut().find(|loss| loss.restored_at > counted_at).expect("a loss");
        let missing = Balance {
            used: units.saturating_sub(loss.survived.used),
            credits_spent: credits.saturating_sub(loss.survived.credits_spent),
        };
        let is_lower = missing.used < loss.missing.used || missing.credits_spent < loss.missing.credits_spent;
        if counted_at < loss.counted_at || is_lower && (!is_from_before || counted_at == loss.counted_at) {
            return false;
        }
        self.credits_spent =
            (self.credits_spent + missing.credits_spent).saturating_sub(loss.missing.credits_spent);
        self.credits_peak = self.credits_peak.max(self.credits_spent);
        *loss = RestoredLoss { window, counted_at, missing, ..*loss };
        true
    }

    /// The units that count against the limit, in the buckets that had started by this `time`.
    fn used_by(&self, window: usize, time: u64) -> u64 {
        let buckets = self.windows[window].buckets.iter();
        buckets.filter(|bucket| !bucket.is_reset && bucket.first <= time).map(|bucket| bucket.units).sum()
    }

    fn restored_by(&self, window: usize, time: u64) -> u64 {
        let losses = self
            .losses
            .iter()
            .filter(|loss| loss.window == window && !loss.is_reset && loss.counted_at <= time);
        losses.map(|loss| loss.missing.used).sum()
    }

    pub fn reset(&mut self) {
        self.losses.iter_mut().for_each(|loss| loss.is_reset = true);
        for window in &mut self.windows {
            window.buckets.iter_mut().for_each(|bucket| bucket.is_reset = true);
        }
    }
}
