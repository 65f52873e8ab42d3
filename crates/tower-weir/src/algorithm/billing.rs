//! The usage of a billing period, with the time of each use. It can be summed for any window, so a change of plan
//! needs no guess.
//!
//! A window counts the usage buckets that lie wholly inside it. The start of each window that is charged is kept as a
//! boundary, and buckets are never merged across a boundary. So the count of a window that was in force is exact. The
//! count of any other window can only be too low, which favours the customer.

use super::{
    meter::{Meter, Taken, Time},
    reading::Reading,
};
use crate::model::{Bounds, MAX_UNITS, Made, Quota, Window};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// Old buckets are merged when there are more than this.
const MAX_BUCKETS: usize = 80;

#[derive(Debug, Default)]
pub(crate) struct History {
    /// In the order of their first units.
    buckets: Vec<UsageBucket>,
    /// The starts and ends of recently charged windows, with the most recently used first.
    boundaries: [u64; 4],
    credits_spent: u64,
    /// The high-water mark of spent credits. If the total that the application saved is above it, the store has lost data.
    credits_peak: u64,
    kept_until: u64,
}

/// Units that were used from one millisecond to another.
#[derive(Clone, Copy, Debug)]
struct UsageBucket {
    first: u64,
    last: u64,
    units: u64,
    /// Whether the key was reset afterwards. Such units stay on the invoice, but no longer count against the limit.
    is_reset: bool,
}

impl History {
    /// A history that had this `balance` in the window that began at `start`.
    pub(crate) fn with(balance: Balance, start: u64) -> Self {
        let bucket = UsageBucket { first: start, last: start, units: balance.used, is_reset: false };
        let credits_spent = balance.credits_spent;
        Self { buckets: vec![bucket], credits_spent, credits_peak: credits_spent, ..Self::default() }
    }

    /// The balance of the window that holds `at`.
    pub(crate) fn balance(&self, at: u64, quota: &Quota) -> Balance {
        self.balance_in(quota.window(at), quota)
    }

    /// Records `units`, whether or not they fit. They are dated when they were `made`, or `at` the present if that is
    /// not given.
    pub(crate) fn record(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let current = quota.window(at);
        let Made { first, last, .. } = not_after(at, made);
        let window = quota.window(first);
        let previous = self.balance_in(window, quota);
        let after = previous.after(quota, units);
        (self.credits_spent, self.credits_peak) =
            (after.credits_spent, self.credits_peak.max(after.credits_spent));
        // The history is kept for one more window, because a period's end can be moved later and its invoice is
        // written after it.
        self.kept_until = self.kept_until.max(2 * current.end - current.start);
        if after.used == previous.used {
            return;
        }
        if window != current {
            self.keep_boundary(window.end);
            self.keep_boundary(window.start);
        }
        self.keep_boundary(current.start);

        let bucket = UsageBucket { first, last, units: after.used - previous.used, is_reset: false };
        let place = self.place_after(first);
        if let Some(earlier) = self.buckets[..place].last_mut()
            && earlier.try_merge(bucket, MINUTE, &self.boundaries)
        {
            return;
        }
        self.buckets.insert(place, bucket);
        if self.buckets.len() > MAX_BUCKETS {
            self.compact(at, quota.remembers_ms());
        }
    }

    /// Takes `units` off the bucket in which they were `made`. If that bucket has too few, the rest comes off the
    /// window's earlier buckets, and then off its later ones.
    pub(crate) fn give_back(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let Made { first, last, credits } = not_after(at, made);
        let spent = self.credits_spent(quota);
        (self.credits_spent, self.credits_peak) =
            (spent.saturating_sub(credits), self.credits_peak.max(spent));
        let window = quota.window(first);
        let place = self.place_after(last);
        let mut left = units.saturating_sub(credits);
        // A bucket of usage from an outage can cover the time although other buckets start after it, so the search
        // goes back to it.
        let place = self.buckets[..place]
            .iter()
            .rposition(|bucket| bucket.last >= last)
            .map_or(place, |index| index + 1);
        let (earlier, later) = self.buckets.split_at_mut(place);
        let earlier = earlier.iter_mut().rev().take_while(|bucket| bucket.last >= window.start);
        for bucket in earlier.chain(later.iter_mut().take_while(|bucket| bucket.first < window.end)) {
            let taken = left.min(bucket.units);
            (bucket.units, left) = (bucket.units - taken, left - taken);
        }
        self.buckets.retain(|bucket| bucket.units > 0);
    }

    fn balance_in(&self, window: Window, quota: &Quota) -> Balance {
        let used = self.sum(window, |bucket| !bucket.is_reset);
        Balance { used, credits_spent: self.credits_spent(quota) }
    }

    fn credits_spent(&self, quota: &Quota) -> u64 {
        if quota.credits_spent() > self.credits_peak { quota.credits_spent() } else { self.credits_spent }
    }

    fn sum(&self, window: Window, counts: impl Fn(&UsageBucket) -> bool) -> u64 {
        let since_start = self.buckets.iter().rev().take_while(|bucket| bucket.first >= window.start);
        let inside = since_start.filter(|bucket| bucket.last < window.end && counts(bucket));
        inside.fold(0, |sum, bucket| (sum + bucket.units).min(MAX_UNITS))
    }

    fn place_after(&self, time: u64) -> usize {
        self.buckets.partition_point(|bucket| bucket.first <= time)
    }

    fn keep_boundary(&mut self, time: u64) {
        let place = self
            .boundaries
            .iter()
            .position(|boundary| *boundary == time)
            .unwrap_or(self.boundaries.len() - 1);
        self.boundaries[..=place].rotate_right(1);
        self.boundaries[0] = time;
    }

    /// Merges buckets by UTC hours, days and spans of 30 days as they age, and drops those that are older than
    /// `keep`.
    fn compact(&mut self, at: u64, keep: u64) {
        self.buckets.retain(|bucket| at - bucket.last < keep);
        self.buckets.dedup_by(|later, earlier| {
            let granularity = match at - later.last.max(earlier.last) {
                age if age < 10 * MINUTE => MINUTE,
                age if age < 12 * HOUR => HOUR,
                age if age < 35 * DAY => DAY,
                _ => 30 * DAY,
            };
            earlier.try_merge(*later, granularity, &self.boundaries)
        });
    }
}

fn not_after(at: u64, made: Option<Made>) -> Made {
    made.map_or(Made::at(at), |made| Made { first: made.first.min(at), last: made.last.min(at), ..made })
}

impl UsageBucket {
    /// Merges a `later` bucket into this one if both lie within one `granularity` and no boundary is between them.
    /// Returns whether it did.
    fn try_merge(&mut self, later: Self, granularity: u64, boundaries: &[u64]) -> bool {
        let last = self.last.max(later.last);
        let can_merge = self.is_reset == later.is_reset
            && self.first / granularity == last / granularity
            && !boundaries.iter().any(|boundary| (self.first + 1..=last).contains(boundary));
        if can_merge {
            (self.last, self.units) = (last, (self.units + later.units).min(MAX_UNITS));
        }
        can_merge
    }
}

impl Meter for History {
    fn is_idle(&self, at: u64, _period: u64) -> bool {
        self.credits_peak == 0 && at >= self.kept_until
    }

    fn used(&self, at: u64, quota: &Quota) -> u64 {
        self.balance(at, quota).used
    }

    fn wait(&self, at: u64, quota: &Quota, _target: u64) -> u64 {
        quota.window(at).end - at
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64, made: Option<Made>) -> Taken {
        let credits_spent = self.credits_spent(&quota);
        self.record(at, &quota, units, made);
        Taken { refund_tag: at, delay: 0, credits: self.credits_spent - credits_spent }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, _refund_tag: u64, made: Option<Made>) {
        self.give_back(at, &quota, units, made);
    }

    fn fits(&self, time: Time, bounds: &Bounds, cost: u64) -> bool {
        self.read(time, bounds, Some(cost)).fits()
    }

    fn read(&self, Time { now, at, blocked }: Time, bounds: &Bounds, cost: Option<u64>) -> Reading {
        let window = bounds.quota.window(at);
        let balance = self.balance_in(window, &bounds.quota);
        balance.reading(balance, bounds, Moment { at, window_left: window.end - now, blocked }, cost)
    }

    fn restart(&mut self) {
        self.buckets.iter_mut().for_each(|bucket| bucket.is_reset = true);
    }

    /// This counts the units that were certainly spent in the window, including those from before a reset.
    fn spent(&self, window: Window) -> u64 {
        self.sum(window, |_| true)
    }

    fn heap_size(&self) -> usize {
        size_of::<Self>() + self.buckets.capacity() * size_of::<UsageBucket>()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Balance {
    /// The units used in the window, not counting those that credits paid for.
    pub(crate) used: u64,
    pub(crate) credits_spent: u64,
}

/// The times of a reading, in milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) at: u64,
    pub(crate) window_left: u64,
    pub(crate) blocked: u64,
}

impl Balance {
    pub(crate) fn of(reading: &Reading) -> Self {
        Self { used: reading.used, credits_spent: reading.credits_spent }
    }

    pub(crate) fn credits(self, quota: &Quota) -> u64 {
        quota.credits().saturating_sub(self.credits_spent)
    }

    /// What is left of the limit and the credits.
    pub(crate) fn remaining(self, quota: &Quota) -> u64 {
        quota.limit().saturating_sub(self.used) + self.credits(quota)
    }

    /// What is left of the limit, the credits and the overage. Credits can be spent even by a key in debt.
    pub(crate) fn available(self, quota: &Quota) -> u64 {
        quota.ceiling().saturating_sub(self.used) + self.credits(quota)
    }

    /// The balance once `cost` is taken, whether or not it fits.
    pub(crate) fn after(self, quota: &Quota, cost: u64) -> Self {
        let paid = cost.saturating_sub(quota.limit().saturating_sub(self.used)).min(self.credits(quota));
        Self { used: (self.used + cost - paid).min(MAX_UNITS), credits_spent: self.credits_spent + paid }
    }

    /// How many credits a refund of `units` gives back, from a charge of `cost` that got this `reading`.
    pub(crate) fn credits_back(reading: &Reading, quota: &Quota, cost: u64, units: u64) -> u64 {
        let overage =
            reading.used.saturating_sub(quota.limit()).min(cost.saturating_sub(reading.credits_taken));
        units.saturating_sub(overage).min(reading.credits_taken)
    }

    /// The reading for an operation that changed the balance from the `previous` one to this one. If a `cost` is given, the
    /// reading also says how long that cost has to wait.
    pub(crate) fn reading(
        self,
        previous: Self,
        bounds: &Bounds,
        moment: Moment,
        cost: Option<u64>,
    ) -> Reading {
        let quota = &bounds.quota;
        let Moment { at, window_left, blocked } = moment;
        let [shown, previous] = [self, previous].map(|it| Self { used: bounds.cap_debt(it.used), ..it });
        let available = shown.available(quota);
        let capacity = quota.ceiling() + shown.credits(quota);
        let is_in_debt = available == 0 && shown.used > quota.ceiling();
        let retry = match cost {
            None => 0,
            Some(cost) if cost > capacity || capacity == 0 => Reading::NEVER,
            Some(cost) if cost > available || is_in_debt => blocked.max(window_left),
            Some(_) => blocked,
        };
        Reading {
            remaining: if blocked > 0 { 0 } else { shown.remaining(quota) },
            used: shown.used,
            taken: shown.used.saturating_sub(previous.used),
            reset: if blocked > 0 && available > 0 { blocked } else { blocked.max(window_left) },
            retry,
            blocked,
            refund_tag: at,
            credits_spent: shown.credits_spent,
            credits_taken: shown.credits_spent.saturating_sub(previous.credits_spent),
            ..Reading::default()
        }
    }
}
