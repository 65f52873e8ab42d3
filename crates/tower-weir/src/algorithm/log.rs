use std::collections::VecDeque;

use super::meter::{LATEST, Meter, Taken};
use crate::model::{Algorithm, MAX_UNITS, Made, Quota};

/// Above a limit of this many, `sliding-window` rounds times up to this many steps in a period. That
/// bounds the number of entries.
const STEPS: u64 = 64;

/// `sliding-window` and `sliding-log`. Running totals make every question a binary search.
///
/// Both ends of the log are kept here and not on the heap, as most requests need no more.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// The entries before the newest, in order of time. None is empty.
    older: VecDeque<Entry>,
    /// In an empty log it ends at 0, and its total is the base.
    newest: Entry,
    oldest_ends: u64,
    /// The running total before the first entry. Totals wrap.
    base: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    ends: u64,
    total: u64,
}

impl Log {
    fn older_expired(&self, at: u64) -> usize {
        self.older.partition_point(|entry| entry.ends <= at)
    }

    fn total_before(&self, index: usize) -> u64 {
        let previous = index.checked_sub(1).and_then(|index| self.older.get(index));
        previous.map_or(self.base, |entry| entry.total)
    }

    /// The running total through the entries that have ended.
    fn expired_total(&self, at: u64) -> u64 {
        if at < self.oldest_ends {
            self.base
        } else if at < self.newest.ends {
            self.total_before(self.older_expired(at))
        } else {
            self.newest.total
        }
    }

    /// Takes `units` off the end.
    fn shorten(&mut self, units: u64) {
        let kept = self.newest.total.wrapping_sub(self.base) - units;
        while let Some(&entry) = self.older.back().filter(|entry| entry.total.wrapping_sub(self.base) >= kept)
        {
            self.newest = entry;
            self.older.pop_back();
        }
        self.newest =
            Entry { ends: if kept > 0 { self.newest.ends } else { 0 }, total: self.base.wrapping_add(kept) };
        self.find_oldest();
    }

    fn find_oldest(&mut self) {
        self.oldest_ends = self.older.front().unwrap_or(&self.newest).ends;
    }
}

impl Meter for Log {
    fn heap_size(&self) -> usize {
        self.older.capacity() * size_of::<Entry>()
    }

    fn is_idle(&self, at: u64, _period: u64) -> bool {
        self.newest.ends <= at
    }

    fn used(&self, at: u64, _quota: &Quota) -> u64 {
        self.newest.total.wrapping_sub(self.expired_total(at))
    }

    fn wait(&self, at: u64, _quota: &Quota, target: u64) -> u64 {
        let total = self.newest.total;
        if total.wrapping_sub(self.base) == target + 1 {
            return self.oldest_ends - at;
        }
        let frees = self.older.partition_point(|entry| total.wrapping_sub(entry.total) > target);
        self.older.get(frees).unwrap_or(&self.newest).ends - at
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64, _made: Option<Made>) -> Taken {
        let period = quota.period_ms();
        // Forced charges can pass the limit without bound. So a log in debt rounds its times as a large one does,
        // which bounds its size.
        let rounds = quota.algorithm() == Algorithm::SlidingWindow && quota.limit() > STEPS
            || self.used(at, &quota) > quota.limit();
        let ends = period + if rounds { at.next_multiple_of(period.div_ceil(STEPS)) } else { at };
        if self.oldest_ends <= at {
            self.base = self.expired_total(at);
            self.older.drain(..self.older_expired(at));
            if self.newest.ends <= at {
                self.newest.ends = ends;
            }
            self.find_oldest();
        }

        let units = units.min(MAX_UNITS - self.newest.total.wrapping_sub(self.base));
        if self.newest.ends < ends && units > 0 {
            self.older.push_back(self.newest);
            self.newest.ends = ends;
        }
        self.newest.total = self.newest.total.wrapping_add(units);
        Taken { refund_tag: self.newest.ends, ..Taken::default() }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, refund_tag: u64, _made: Option<Made>) {
        if refund_tag == LATEST {
            return self.shorten(units.min(self.used(at, &quota)));
        }
        let index = self.older.partition_point(|entry| entry.ends < refund_tag);
        let entry = *self.older.get(index).unwrap_or(&self.newest);
        if entry.ends != refund_tag {
            return;
        }
        let held = entry.total.wrapping_sub(self.total_before(index));
        for entry in self.older.range_mut(index..).chain([&mut self.newest]) {
            entry.total = entry.total.wrapping_sub(units.min(held));
        }
        if units >= held {
            if self.older.remove(index).is_none() {
                self.newest = self.older.pop_back().unwrap_or(Entry { ends: 0, total: self.base });
            }
            self.find_oldest();
        }
    }
}
