//! The usage of long windows that Redis has not had yet, summed by counter and window.

use std::{
    collections::{BTreeMap, btree_map},
    ops::{Bound, RangeInclusive},
};

use super::interner::Interner;
use crate::{
    model::{Charge, CounterId, Key, Limit, MAX_UNITS, Window},
    store::Operation,
};

/// What an entry takes, with its part of the tree.
const ENTRY_BYTES: usize = 208;

/// A counter, and when the window starts.
type Id = (CounterId, u64);

pub(super) struct Backlog {
    entries: BTreeMap<Id, Entry>,
    limits: Interner,
    bytes: usize,
    max_bytes: usize,
    /// Where the last page ended, so that the counters of a shard that is still down hold up no others.
    cursor: Option<Id>,
}

/// Units are negative for a refund.
struct Entry {
    limit: Limit,
    key: Key,
    window_end: u64,
    /// These end in a refund that may be more than the key has used. Redis stops at zero, so they go first, by themselves.
    first: i64,
    waiting: i64,
    /// These are on their way. They stay here until Redis answers, as they still count if it does not.
    sending: i64,
    is_sending_first: bool,
    bytes: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    /// A charge, or the refund of units that were charged.
    Units(i64),
    /// A refund of so many units, which the key may never have used.
    DownToZero(i64),
}

impl Change {
    pub(super) fn units(self) -> i64 {
        match self {
            Self::Units(units) => units,
            Self::DownToZero(units) => -units,
        }
    }
}

/// A sum on its way to Redis.
pub(super) struct Late {
    /// Its cost is the size of the sum.
    pub(super) charge: Charge,
    pub(super) window: Window,
    pub(super) is_refund: bool,
}

impl Late {
    pub(super) fn operation(&self) -> Operation {
        Operation::Late { window: self.window, is_refund: self.is_refund }
    }
}

impl Backlog {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { entries: BTreeMap::new(), limits: Interner::default(), bytes: 0, max_bytes, cursor: None }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// What a count of `used` comes to once Redis has had what is owed.
    pub(super) fn after(&self, counter: CounterId, window: Window, used: u64) -> u64 {
        let sums = self
            .entries
            .get(&(counter, window.start))
            .map(|entry| [entry.sending, entry.first, entry.waiting]);
        sums.into_iter().flatten().fold(used, u64::saturating_add_signed)
    }

    /// Says whether there was room.
    pub(super) fn add(&mut self, charge: &Charge, window: Window, change: Change) -> bool {
        let id = (charge.counter, window.start);
        let entry = match self.entries.entry(id) {
            btree_map::Entry::Occupied(entry) if entry.get().limit.is_like(&charge.limit) => entry.into_mut(),
            btree_map::Entry::Vacant(_) if self.bytes >= self.max_bytes => return change.units() == 0,
            place => {
                // The sum goes under the newest plan, whose window may end later.
                let (limit, heap_size) = self.limits.intern(&charge.limit);
                let entry = place.or_insert_with(|| Entry {
                    limit: limit.clone(),
                    key: charge.key.clone(),
                    window_end: 0,
                    first: 0,
                    waiting: 0,
                    sending: 0,
                    is_sending_first: false,
                    bytes: 0,
                });
                let bytes = (ENTRY_BYTES + heap_size).max(entry.bytes as usize);
                self.bytes += bytes - entry.bytes as usize;
                (entry.limit, entry.window_end, entry.bytes) = (limit, window.end, bytes as u32);
                entry
            }
        };
        add(&mut entry.waiting, change.units());
        if matches!(change, Change::DownToZero(_)) && entry.waiting < 0 {
            add(&mut entry.first, std::mem::take(&mut entry.waiting));
        }
        self.remove_if_empty(id);
        true
    }

    /// Starts to send what one counter is owed.
    pub(super) fn take(&mut self, counter: CounterId) -> Vec<Late> {
        self.entries.range_mut(windows_of(counter)).filter_map(start_sending).collect()
    }

    /// Starts to send the next sums, up to `most`.
    pub(super) fn take_page(&mut self, most: usize) -> Vec<Late> {
        let after = self.cursor.map_or(Bound::Unbounded, Bound::Excluded);
        let mut page = Vec::from_iter(
            self.entries.range_mut((after, Bound::Unbounded)).filter_map(start_sending).take(most),
        );
        if page.len() < most {
            let rest = most - page.len();
            page.extend(self.entries.iter_mut().filter_map(start_sending).take(rest));
        }
        self.cursor = page.last().map(|late| (late.charge.counter, late.window.start));
        page
    }

    /// Gives up all that is owed: each limit and key, with its window's start and its units.
    pub(super) fn drain(&mut self) -> Vec<(Limit, Key, u64, i64)> {
        self.bytes = 0;
        let sum = |((_, start), entry): (Id, Entry)| {
            (entry.limit, entry.key, start, entry.sending + entry.first + entry.waiting)
        };
        std::mem::take(&mut self.entries).into_iter().map(sum).collect()
    }

    /// Ends the sending of a sum. If it certainly did not run, it waits `again`.
    pub(super) fn finish(&mut self, counter: CounterId, window: Window, again: bool) {
        let id = (counter, window.start);
        if let Some(entry) = self.entries.get_mut(&id) {
            let sent = std::mem::take(&mut entry.sending);
            let sum = if entry.is_sending_first || entry.first != 0 {
                &mut entry.first
            } else {
                &mut entry.waiting
            };
            add(sum, if again { sent } else { 0 });
            self.remove_if_empty(id);
        }
    }

    /// Drops what still waits for a counter that has been reset.
    pub(super) fn clear(&mut self, counter: CounterId) {
        for id in Vec::from_iter(self.entries.range(windows_of(counter)).map(|(id, _)| *id)) {
            self.entries.entry(id).and_modify(|entry| (entry.first, entry.waiting) = (0, 0));
            self.remove_if_empty(id);
        }
    }

    fn remove_if_empty(&mut self, id: Id) {
        if let btree_map::Entry::Occupied(entry) = self.entries.entry(id)
            && (entry.get().first, entry.get().waiting, entry.get().sending) == (0, 0, 0)
        {
            self.bytes -= entry.remove().bytes as usize;
        }
    }
}

fn add(sum: &mut i64, units: i64) {
    *sum = (*sum + units).clamp(-(MAX_UNITS as i64), MAX_UNITS as i64);
}

fn windows_of(counter: CounterId) -> RangeInclusive<Id> {
    (counter, 0)..=(counter, u64::MAX)
}

/// Only one sum of an entry is on its way at a time, so that an answer says which one has arrived.
fn start_sending((&(_, start), entry): (&Id, &mut Entry)) -> Option<Late> {
    if entry.sending != 0 {
        return None;
    }
    entry.is_sending_first = entry.first != 0;
    entry.sending =
        std::mem::take(if entry.is_sending_first { &mut entry.first } else { &mut entry.waiting });
    Some(Late {
        charge: Charge::new(&entry.limit, &entry.key).cost(entry.sending.unsigned_abs()),
        window: Window { start, end: entry.window_end },
        is_refund: entry.sending < 0,
    })
}
