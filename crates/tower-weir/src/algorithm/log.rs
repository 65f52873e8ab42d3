use std::collections::VecDeque;

use super::meter::{Meter, Taken};
use crate::quota::{Algorithm, MAX_UNITS, Quota};

/// Above a limit of this many, `sliding-window` rounds times up to this many steps in a period. That
/// bounds the number of entries.
const STEPS: u64 = 64;

/// `sliding-window` and `sliding-log`. Running totals make every question a binary search.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// In order of time. None is empty.
    entries: VecDeque<Entry>,
    /// The running total before the first entry. Totals wrap.
    base: u64,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    ends: u64,
    total: u64,
}

impl Log {
    pub(super) fn heap_size(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>()
    }

    fn expired(&self, at: u64) -> usize {
        match self.entries.front() {
            Some(oldest) if oldest.ends <= at => self.entries.partition_point(|entry| entry.ends <= at),
            _ => 0,
        }
    }

    fn total_before(&self, index: usize) -> u64 {
        let previous = index.checked_sub(1).and_then(|index| self.entries.get(index));
        previous.map_or(self.base, |entry| entry.total)
    }

    fn total(&self) -> u64 {
        self.total_before(self.entries.len())
    }
}

impl Meter for Log {
    fn used(&self, at: u64, _period: u64) -> u64 {
        self.total().wrapping_sub(self.total_before(self.expired(at)))
    }

    fn wait(&self, at: u64, _period: u64, target: u64) -> u64 {
        let total = self.total();
        let frees = self.entries.partition_point(|entry| total.wrapping_sub(entry.total) > target);
        self.entries.get(frees).map_or(0, |entry| entry.ends - at)
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken {
        let (period, expired) = (quota.period_ms(), self.expired(at));
        self.base = self.total_before(expired);
        self.entries.drain(..expired);

        let rounds = quota.algorithm() == Algorithm::SlidingWindow && quota.limit() > STEPS;
        let ends = period + if rounds { at.next_multiple_of(period.div_ceil(STEPS)) } else { at };
        let units = units.min(MAX_UNITS - self.used(at, period));
        let total = self.total().wrapping_add(units);
        match self.entries.back_mut() {
            Some(newest) if newest.ends >= ends || units == 0 => newest.total = total,
            _ => self.entries.push_back(Entry { ends, total }),
        }
        Taken { mark: self.entries.back().map_or(ends, |newest| newest.ends), delay: 0 }
    }

    fn refund(&mut self, _at: u64, _quota: Quota, units: u64, mark: u64) {
        let Ok(index) = self.entries.binary_search_by_key(&mark, |entry| entry.ends) else { return };
        let held = self.total_before(index + 1).wrapping_sub(self.total_before(index));
        for entry in self.entries.range_mut(index..) {
            entry.total = entry.total.wrapping_sub(units.min(held));
        }
        if units >= held {
            self.entries.remove(index);
        }
    }
}
