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
const ENTRY_BYTES: usize = 192;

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
    waiting: i64,
    /// These are on their way. They stay here until Redis answers, as they still count if it does not.
    sending: i64,
    bytes: u32,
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

    pub(super) fn units(&self, counter: CounterId, window: Window) -> i64 {
        self.entries.get(&(counter, window.start)).map_or(0, |entry| entry.waiting + entry.sending)
    }

    /// Says whether there was room.
    pub(super) fn add(&mut self, charge: &Charge, window: Window, units: i64) -> bool {
        let id = (charge.counter, window.start);
        match self.entries.entry(id) {
            btree_map::Entry::Occupied(entry) => {
                let entry = entry.into_mut();
                entry.waiting = (entry.waiting + units).clamp(-(MAX_UNITS as i64), MAX_UNITS as i64);
                entry.window_end = entry.window_end.max(window.end);
            }
            btree_map::Entry::Vacant(_) if self.bytes >= self.max_bytes => return units == 0,
            btree_map::Entry::Vacant(place) => {
                let (limit, heap_size) = self.limits.intern(&charge.limit);
                let bytes = ENTRY_BYTES + heap_size;
                self.bytes += bytes;
                place.insert(Entry {
                    limit,
                    key: charge.key.clone(),
                    window_end: window.end,
                    waiting: units,
                    sending: 0,
                    bytes: bytes as u32,
                });
            }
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

    /// Ends the sending of a sum. If it certainly did not run, it waits `again`.
    pub(super) fn finish(&mut self, counter: CounterId, window: Window, again: bool) {
        let id = (counter, window.start);
        if let Some(entry) = self.entries.get_mut(&id) {
            let sent = std::mem::take(&mut entry.sending);
            entry.waiting += if again { sent } else { 0 };
            self.remove_if_empty(id);
        }
    }

    /// Drops what still waits for a counter that has been reset.
    pub(super) fn clear(&mut self, counter: CounterId) {
        for id in Vec::from_iter(self.entries.range(windows_of(counter)).map(|(id, _)| *id)) {
            self.entries.entry(id).and_modify(|entry| entry.waiting = 0);
            self.remove_if_empty(id);
        }
    }

    fn remove_if_empty(&mut self, id: Id) {
        if let btree_map::Entry::Occupied(entry) = self.entries.entry(id)
            && (entry.get().waiting, entry.get().sending) == (0, 0)
        {
            self.bytes -= entry.remove().bytes as usize;
        }
    }
}

fn windows_of(counter: CounterId) -> RangeInclusive<Id> {
    (counter, 0)..=(counter, u64::MAX)
}

/// Only one sum of an entry is on its way at a time, so that an answer says which one has arrived.
fn start_sending((&(_, start), entry): (&Id, &mut Entry)) -> Option<Late> {
    if entry.sending != 0 {
        return None;
    }
    entry.sending = std::mem::take(&mut entry.waiting);
    Some(Late {
        charge: Charge::new(&entry.limit, &entry.key).cost(entry.sending.unsigned_abs()),
        window: Window { start, end: entry.window_end },
        is_refund: entry.sending < 0,
    })
}
