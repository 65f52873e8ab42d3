//! A billing period: the history of its units, that of its credits, and how a charge or a refund is split between them.

use super::{
    meter::{Meter, Taken, Time},
    reading::Reading,
    usage_history::{DAYS_KEPT, Merging, Records, UsageBucket, UsageHistory},
};
use crate::model::{Bounds, DAY_MS, Key, MAX_UNITS, Made, Quota, Window};

#[derive(Debug, Default)]
pub(crate) struct History {
    units: UsageHistory,
    credits: UsageHistory,
    /// The starts and ends of recently charged windows, with the most recently used first.
    boundaries: [u64; 4],
    credits_spent: u64,
    /// The high-water mark of spent credits. If the total that the application saved is above it, the store has lost data.
    credits_peak: u64,
    kept_until: u64,
    /// The memory store knows its other counters only by a hash, but must be able to list whom it bills.
    pub(crate) key: Option<Key>,
}

impl History {
    /// A history that had this `balance` in the window that began at `start`.
    pub(crate) fn with(Balance { used, credits_spent }: Balance, start: u64) -> Self {
        let history =
            |units| UsageHistory(vec![UsageBucket { first: start, last: start, units, is_reset: false }]);
        let (units, credits) = (history(used), history(credits_spent));
        Self { units, credits, credits_spent, credits_peak: credits_spent, ..Self::default() }
    }

    /// The balance of the window that holds `at`.
    pub(crate) fn balance(&self, at: u64, quota: &Quota) -> Balance {
        self.balance_in(quota.window(at), quota)
    }

    /// Records `units`, whether or not they fit. They are dated when they were `made`, or `at` the present if that is
    /// not given.
    pub(crate) fn record(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let Made { first, last } = not_after(at, made);
        let window = quota.window(first);
        let previous = self.balance_in(window, quota);
        let after = previous.after(quota, units);
        self.set_credits_spent(quota, after.credits_spent);
        // The history is kept for at least one more window, because a period's end can be moved later and its invoice is
        // written after it.
        let current = quota.window(at);
        self.kept_until =
            self.kept_until.max(2 * current.end - current.start).max(at - at % DAY_MS + DAYS_KEPT);

        let bucket = |units| UsageBucket { first, last, units, is_reset: false };
        self.add(
            |history| &mut history.credits,
            bucket(after.credits_spent - previous.credits_spent),
            at,
            quota,
        );
        self.add(|history| &mut history.units, bucket(after.used - previous.used), at, quota);
    }

    /// Refunds `units` that were used when they were `made`.
    ///
    /// They first come off that time, so that each day's total stays right. That can leave the window with spent credits
    /// although its limit has room, or with overage although credits have come back. So units then move between the two.
    pub(crate) fn give_back(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let Made { first, last } = not_after(at, made);
        let window = quota.window(first);
        if !quota.has_credits() {
            self.units.remove(last, units, window);
            return;
        }
        let mut credits_back = self.credits.remove_at(last, units);
        let units_back = self.units.remove(last, units - credits_back, window);
        credits_back += self.credits.remove(last, units - credits_back - units_back, window);

        let used = self.units.sum(window);
        let room = quota.limit().saturating_sub(used);
        let overage = used.saturating_sub(quota.limit());
        for bucket in self.credits.take_latest(room.min(units - credits_back), window) {
            credits_back += bucket.units;
            self.add(|history| &mut history.units, bucket, at, quota);
        }
        for bucket in self.units.take_latest(overage.min(credits_back), window) {
            credits_back -= bucket.units;
            self.add(|history| &mut history.credits, bucket, at, quota);
        }
        self.set_credits_spent(quota, self.credits_spent(quota).saturating_sub(credits_back));
    }

    pub(crate) fn records(&self, at: u64) -> Records {
        Records { at, units: self.units.0.clone(), credits: self.credits.0.clone(), ..Records::default() }
    }

    fn add(
        &mut self,
        history: fn(&mut Self) -> &mut UsageHistory,
        bucket: UsageBucket,
        at: u64,
        quota: &Quota,
    ) {
        if bucket.units == 0 {
            return;
        }
        let current = quota.window(at);
        if bucket.first < current.start {
            let window = quota.window(bucket.first);
            self.keep_boundary(window.end);
            self.keep_boundary(window.start);
        }
        self.keep_boundary(current.start);
        let merging = Merging { at, boundaries: self.boundaries, keep: quota.remembers_ms() };
        history(self).add(bucket, &merging);
    }

    fn balance_in(&self, window: Window, quota: &Quota) -> Balance {
        Balance { used: self.units.sum(window), credits_spent: self.credits_spent(quota) }
    }

    fn credits_spent(&self, quota: &Quota) -> u64 {
        if quota.credits_spent() > self.credits_peak { quota.credits_spent() } else { self.credits_spent }
    }

    fn set_credits_spent(&mut self, quota: &Quota, spent: u64) {
        self.credits_peak = self.credits_peak.max(self.credits_spent(quota)).max(spent);
        self.credits_spent = spent;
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
}

fn not_after(at: u64, made: Option<Made>) -> Made {
    made.map_or(Made::at(at), |made| Made { first: made.first.min(at), last: made.last.min(at) })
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
        self.units.restart();
        self.credits.restart();
    }

    fn heap_size(&self) -> usize {
        size_of::<Self>() + self.units.heap_size() + self.credits.heap_size()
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
