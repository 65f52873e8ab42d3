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
    units: Buckets,
    credits: Buckets,
}

/// In the order of their first units.
#[derive(Clone, Debug, Default)]
struct Buckets(Vec<UsageBucket>);

/// The units of up to a minute. Their times decide whether a refund comes off units from before a reset or after it.
#[derive(Clone, Debug)]
struct UsageBucket {
    first: u64,
    last: u64,
    units: u64,
    is_reset: bool,
}

impl Buckets {
    fn sum(&self, counts: impl Fn(&UsageBucket) -> bool) -> u64 {
        self.0.iter().filter(|bucket| counts(bucket)).map(|bucket| bucket.units).sum()
    }

    fn add(&mut self, units: u64, [first, last]: [u64; 2]) {
        let place = self.0.partition_point(|bucket| bucket.first <= first);
        match self.0[..place].last_mut() {
            _ if units == 0 => {}
            Some(earlier)
                if !earlier.is_reset && earlier.first / MINUTE == earlier.last.max(last) / MINUTE =>
            {
                earlier.units += units;
                earlier.last = earlier.last.max(last);
            }
            _ => self.0.insert(place, UsageBucket { first, last, units, is_reset: false }),
        }
    }

    fn covering(&self, time: u64) -> Option<usize> {
        self.0.iter().rposition(|bucket| (bucket.first..=bucket.last).contains(&time))
    }

    /// The places of the buckets, from the one that has this `time` backwards, and then the later ones.
    fn around(&self, time: u64) -> Vec<usize> {
        let started = self.0.partition_point(|bucket| bucket.first <= time);
        let split = self.covering(time).map_or(started, |index| index + 1);
        (0..split).rev().chain(split..self.0.len()).collect()
    }

    /// Takes up to so many `units` from the buckets at these `places`, and returns how many. They go to the `other`
    /// buckets, if there are any.
    fn take(
        &mut self,
        units: u64,
        places: impl IntoIterator<Item = usize>,
        mut other: Option<&mut Self>,
    ) -> u64 {
        let mut left = units;
        for place in places {
            let bucket = &mut self.0[place];
            let taken = left.min(bucket.units);
            bucket.units -= taken;
            left -= taken;
            other.iter_mut().for_each(|other| other.add(taken, [bucket.first, bucket.last]));
        }
        self.0.retain(|bucket| bucket.units > 0);
        units - left
    }

    /// Moves up to so many of the latest `units` since the last reset, and returns how many.
    fn move_to(&mut self, other: &mut Self, units: u64) -> u64 {
        let places = Vec::from_iter((0..self.0.len()).rev().filter(|place| !self.0[*place].is_reset));
        self.take(units, places, Some(other))
    }
}

impl Billing {
    pub fn balance(&self, window: usize) -> Balance {
        let used = self.used_by(window, u64::MAX) + self.restored_by(window, u64::MAX);
        Balance { used, credits_spent: self.credits_spent }
    }

    /// The units, the credits and the restored units on the invoice, which a reset does not change.
    pub fn invoice(&self, window: usize) -> [u64; 3] {
        let Window { units, credits } = &self.windows[window];
        let losses = self.losses.iter().filter(|loss| loss.window == window);
        [units.sum(|_| true), credits.sum(|_| true), losses.map(|loss| loss.missing.used).sum()]
    }

    pub fn credits_spent(&self) -> u64 {
        self.credits_spent
    }

    /// Takes units that were used between these `times`.
    pub fn take(&mut self, quota: &Quota, window: usize, units: u64, times: [u64; 2]) {
        let before = self.balance(window);
        let after = before.charged(quota, units);
        self.credits_spent = after.credits_spent;
        self.credits_peak = self.credits_peak.max(after.credits_spent);
        self.windows[window].units.add(after.used - before.used, times);
        self.windows[window].credits.add(after.credits_spent - before.credits_spent, times);
    }

    /// Gives back units that were used at this `time`. Returns how many of them the window did not have.
    pub fn refund(&mut self, quota: &Quota, window: usize, refund: u64, time: u64) -> u64 {
        let has_credits = quota.credits > 0;
        let credits = &mut self.windows[window].credits;
        let mut credits_back = credits.take(refund, credits.covering(time).filter(|_| has_credits), None);
        let mut left = refund - credits_back;
        if self.restored_by(window, u64::MAX) > 0 && self.used_by(window, time) == 0 {
            for loss in self.losses.iter_mut().filter(|loss| loss.window == window && loss.counted_at >= time)
            {
                let taken = left.min(loss.missing.used);
                loss.missing.used -= taken;
                left -= taken;
            }
        }
        let units = &mut self.windows[window].units;
        left -= units.take(left, units.around(time), None);
        if !has_credits {
            return left;
        }
        let used = self.balance(window).used;
        let Window { units, credits } = &mut self.windows[window];
        let more_credits = credits.take(left, credits.around(time), None);
        credits_back += more_credits;
        // Credits must not stay spent while the limit has room, nor come back while there is overage.
        credits_back += credits.move_to(units, quota.limit.saturating_sub(used).min(refund - credits_back));
        credits_back -= units.move_to(credits, used.saturating_sub(quota.limit).min(credits_back));
        self.credits_spent = self.credits_spent.saturating_sub(credits_back);
        left - more_credits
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
        self.windows[window].units.sum(|bucket| !bucket.is_reset && bucket.first <= time)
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
            window.units.0.iter_mut().chain(&mut window.credits.0).for_each(|bucket| bucket.is_reset = true);
        }
    }
}
