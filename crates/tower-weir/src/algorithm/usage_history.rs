//! Units with the time of each use. They can be summed for any window, so a change of plan needs no guess.
//!
//! A window counts the usage buckets that lie wholly inside it. The start of each window that is charged is kept as a
//! boundary, and buckets are never merged across a boundary. So the count of a window that was in force is exact. The
//! count of any other window can only be too low, which favours the customer.

use crate::model::{DAY_MS, MAX_UNITS, Window};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
/// Old buckets are merged when there are more than this.
const MAX_BUCKETS: usize = 128;
/// A billing period, and its buckets' UTC days, are kept for this long after the start of the day of their use.
pub(super) const DAYS_KEPT: u64 = 71 * DAY_MS;

/// The buckets are in the order of their first units.
#[derive(Clone, Debug, Default)]
pub(super) struct UsageHistory(pub(super) Vec<UsageBucket>);

/// Units that were used from one millisecond to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UsageBucket {
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) units: u64,
    /// Whether the key was reset afterwards. Such units stay on the invoice, but no longer count against the limit.
    pub(crate) is_reset: bool,
}

/// What a history needs to know to merge its buckets.
#[derive(Clone, Copy)]
pub(super) struct Merging {
    pub(super) at: u64,
    pub(super) boundaries: [u64; 4],
    /// Buckets are dropped when they are this old.
    pub(super) keep: u64,
}

impl UsageHistory {
    /// The units that count against the limit in this `window`.
    pub(super) fn sum(&self, window: Window) -> u64 {
        let since_start = self.0.iter().rev().take_while(|bucket| bucket.first >= window.start);
        let inside = since_start.filter(|bucket| bucket.last < window.end && !bucket.is_reset);
        inside.fold(0, |sum, bucket| (sum + bucket.units).min(MAX_UNITS))
    }

    pub(super) fn add(&mut self, bucket: UsageBucket, merging: &Merging) {
        let place = self.place_after(bucket.first);
        if let Some(earlier) = self.0[..place].last_mut()
            && earlier.try_merge(bucket, MINUTE, &merging.boundaries)
        {
            return;
        }
        self.0.insert(place, bucket);
        if self.0.len() > MAX_BUCKETS {
            self.compact(merging);
        }
    }

    /// Takes up to so many `units` from the bucket that covers this `time`, and returns how many.
    pub(super) fn remove_at(&mut self, time: u64, units: u64) -> u64 {
        let covering = self.place_covering(time);
        self.take(covering, units, |_| {})
    }

    /// Does the same, and takes the rest from the window's earlier buckets, and then from its later ones.
    pub(super) fn remove(&mut self, time: u64, units: u64, window: Window) -> u64 {
        let place = self.place_covering(time).map_or(self.place_after(time), |index| index + 1);
        let earlier = (0..place).rev().take_while(|&index| self.0[index].last >= window.start);
        let later = (place..self.0.len()).take_while(|&index| self.0[index].first < window.end);
        self.take(Vec::from_iter(earlier.chain(later)), units, |_| {})
    }

    /// Takes up to so many of the window's latest `units` since its reset, and returns them with their times.
    pub(super) fn take_latest(&mut self, units: u64, window: Window) -> Vec<UsageBucket> {
        let counts = |&index: &usize| {
            let bucket = self.0[index];
            bucket.first >= window.start && bucket.last < window.end && !bucket.is_reset
        };
        let mut taken = Vec::new();
        self.take(Vec::from_iter((0..self.0.len()).rev().filter(counts)), units, |part| taken.push(part));
        taken
    }

    pub(super) fn restart(&mut self) {
        self.0.iter_mut().for_each(|bucket| bucket.is_reset = true);
    }

    pub(super) fn heap_size(&self) -> usize {
        self.0.capacity() * size_of::<UsageBucket>()
    }

    /// Takes up to so many `units` from the buckets at these `places`, in that order, and returns how many.
    fn take(
        &mut self,
        places: impl IntoIterator<Item = usize>,
        units: u64,
        mut on_taken: impl FnMut(UsageBucket),
    ) -> u64 {
        let mut left = units;
        for place in places {
            let bucket = &mut self.0[place];
            let taken = left.min(bucket.units);
            if taken > 0 {
                bucket.units -= taken;
                left -= taken;
                on_taken(UsageBucket { units: taken, ..*bucket });
            }
        }
        self.0.retain(|bucket| bucket.units > 0);
        units - left
    }

    fn place_after(&self, time: u64) -> usize {
        self.0.partition_point(|bucket| bucket.first <= time)
    }

    /// A bucket of usage from an outage can cover a time although other buckets start after it.
    fn place_covering(&self, time: u64) -> Option<usize> {
        self.0[..self.place_after(time)].iter().rposition(|bucket| bucket.last >= time)
    }

    /// Merges buckets by UTC hours, days and spans of 30 days as they age, and drops the oldest.
    fn compact(&mut self, &Merging { at, boundaries, keep }: &Merging) {
        self.0.retain(|bucket| at - bucket.last < keep);
        self.0.dedup_by(|later, earlier| {
            let granularity = match at - later.last.max(earlier.last) {
                age if age < 10 * MINUTE => MINUTE,
                age if age < 12 * HOUR => HOUR,
                age if age < DAYS_KEPT => DAY_MS,
                _ => 30 * DAY_MS,
            };
            earlier.try_merge(*later, granularity, &boundaries)
        });
    }
}

impl UsageBucket {
    /// Whether it has units from both before this `time` and from then on.
    pub(crate) fn straddles(&self, time: u64) -> bool {
        self.first < time && time <= self.last
    }

    /// Merges a `later` bucket into this one if both lie within one `granularity` and no boundary is between them.
    /// Returns whether it did.
    fn try_merge(&mut self, later: Self, granularity: u64, boundaries: &[u64]) -> bool {
        let units = (self.units + later.units).min(MAX_UNITS);
        let merged = Self { last: self.last.max(later.last), units, ..*self };
        let can_merge = self.is_reset == later.is_reset
            && merged.first / granularity == merged.last / granularity
            && !boundaries.iter().any(|boundary| merged.straddles(*boundary));
        if can_merge {
            *self = merged;
        }
        can_merge
    }
}

/// All that a store has of a billing period's past, from which a report is made.
#[derive(Clone, Debug, Default)]
pub(crate) struct Records {
    /// The store's time.
    pub(crate) at: u64,
    pub(crate) units: Vec<UsageBucket>,
    pub(crate) credits: Vec<UsageBucket>,
    /// The units that were restored in the time that was asked for.
    pub(crate) restored: u64,
    /// The credits that instances of state format 2 have spent, and the latest time at which they can have done so.
    pub(crate) undated_credits: u64,
    pub(crate) undated_until: u64,
}
