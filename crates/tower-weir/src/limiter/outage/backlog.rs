//! The usage of long windows that Redis has not had yet, summed by counter and window.
//!
//! A bill's sums are also kept apart by UTC day, and by the credits that they may take, so that they land as they would have.

use std::{
    collections::{BTreeMap, btree_map},
    ops::{Bound, RangeInclusive},
};

use super::interner::Interner;
use crate::{
    model::{Charge, CounterId, Key, Limit, MAX_UNITS, Made, Quota},
    store::Operation,
};

/// What an entry takes, with its part of the tree.
const ENTRY_BYTES: usize = 240;

/// A counter, and a number that rises with each new sum.
type Id = (CounterId, u64);

pub(super) struct Backlog {
    entries: BTreeMap<Id, Entry>,
    limits: Interner,
    bytes: usize,
    max_bytes: usize,
    /// Where the last page ended, so that the counters of a shard that is still down hold up no others.
    cursor: Option<Id>,
    serial: u64,
    /// This holds counters only after an outage across a window's boundary, and only until the next such one.
    early: BTreeMap<CounterId, EarlyUsage>,
}

/// Usage that Redis has counted in the window before the one in which this instance admitted it. A refund must follow it there.
struct EarlyUsage {
    dated: RangeInclusive<u64>,
    counted_at: u64,
}

/// Units are negative for a refund.
struct Entry {
    limit: Limit,
    key: Key,
    /// When the units were used, and how many of a waiting refund go back to the credits.
    made: Made,
    /// These end in a refund that may be more than the key has used. Redis stops at zero, so they go first, by themselves.
    first: i64,
    waiting: i64,
    /// These are on their way. They stay here until Redis answers, as they still count if it does not.
    sending: i64,
    is_sending_first: bool,
    /// A bill's units from before a reset are still sent, but no longer count here.
    is_reset: bool,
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
    pub(super) made: Made,
    pub(super) serial: u64,
    pub(super) is_refund: bool,
}

impl Late {
    pub(super) fn operation(&self) -> Operation {
        Operation::Late { serial: self.serial, is_refund: self.is_refund }
    }
}

impl Backlog {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            limits: Interner::default(),
            bytes: 0,
            max_bytes,
            cursor: None,
            serial: 0,
            early: BTreeMap::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has(&self, counter: CounterId) -> bool {
        self.entries.range(sums_of(counter)).next().is_some()
    }

    /// Notes when Redis has counted a sum. If this machine's clock is fast, that can be before the sum's window has begun.
    pub(super) fn note_arrival(&mut self, charge: &Charge, counted_at: u64) {
        let Some(made) = charge.made.as_deref() else { return };
        let window = charge.quota().window(made.first);
        if counted_at >= window.start {
            return;
        }
        if self.early.values().next().is_some_and(|earlier| *earlier.dated.start() != window.start) {
            self.early.clear();
        }
        self.early.insert(charge.counter, EarlyUsage { dated: window.start..=made.last, counted_at });
    }

    /// The time at which Redis has the units that this instance dated at `time`.
    pub(super) fn time_in_redis(&self, counter: CounterId, time: u64) -> u64 {
        self.early
            .get(&counter)
            .filter(|early| early.dated.contains(&time))
            .map_or(time, |early| early.counted_at)
    }

    /// What a counter is owed, in order: each sum with its quota and its times.
    pub(super) fn sums(&self, counter: CounterId) -> impl Iterator<Item = (Quota, i64, Made)> {
        self.entries.range(sums_of(counter)).filter(|(_, entry)| !entry.is_reset).flat_map(|(_, entry)| {
            let (quota, plain) = (entry.limit.quota(), Made { credits: 0, ..entry.made });
            [(quota, entry.sending, plain), (quota, entry.first, plain), (quota, entry.waiting, entry.made)]
        })
    }

    /// Says whether there was room.
    pub(super) fn add(&mut self, charge: &Charge, made: Made, change: Change) -> bool {
        let known = self
            .entries
            .range(sums_of(charge.counter))
            .rfind(|(_, entry)| entry.takes(&charge.quota(), made));
        let id = known.map_or((charge.counter, self.serial), |(id, _)| *id);
        let entry = match self.entries.entry(id) {
            btree_map::Entry::Occupied(entry) if entry.get().limit.is_like(&charge.limit) => entry.into_mut(),
            btree_map::Entry::Vacant(_) if self.bytes >= self.max_bytes => return change.units() == 0,
            place => {
                // The sum goes under the newest plan, whose window may end later.
                let (limit, heap_size) = self.limits.intern(&charge.limit);
                let entry = place.or_insert_with(|| Entry {
                    limit: limit.clone(),
                    key: charge.key.clone(),
                    made: Made { credits: 0, ..made },
                    first: 0,
                    waiting: 0,
                    sending: 0,
                    is_sending_first: false,
                    is_reset: false,
                    bytes: 0,
                });
                let bytes = (ENTRY_BYTES + heap_size).max(entry.bytes as usize);
                (self.bytes, self.serial) = (self.bytes + bytes - entry.bytes as usize, self.serial + 1);
                (entry.limit, entry.bytes) = (limit, bytes as u32);
                entry
            }
        };
        add(&mut entry.waiting, change.units());
        // A refund that only cancels units which are waiting here has no credits to give back.
        let credits = (entry.made.credits + made.credits).min(entry.waiting.min(0).unsigned_abs());
        entry.made =
            Made { first: entry.made.first.min(made.first), last: entry.made.last.max(made.last), credits };
        if matches!(change, Change::DownToZero(_)) && entry.waiting < 0 {
            add(&mut entry.first, entry.waiting + credits as i64);
            entry.waiting = -(credits as i64);
        }
        self.remove_if_empty(id);
        true
    }

    /// Starts to send what one counter is owed.
    pub(super) fn take(&mut self, counter: CounterId) -> Vec<Late> {
        self.entries.range_mut(sums_of(counter)).filter_map(start_sending).collect()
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
        self.cursor = page.last().map(|late| (late.charge.counter, late.serial));
        page
    }

    /// Gives up all that is owed: each limit and key, with its window's start and its units.
    pub(super) fn drain(&mut self) -> Vec<(Limit, Key, u64, i64)> {
        self.bytes = 0;
        let sum = |(_, entry): (Id, Entry)| {
            let start = entry.limit.quota().window(entry.made.first).start;
            (entry.limit, entry.key, start, entry.sending + entry.first + entry.waiting)
        };
        std::mem::take(&mut self.entries).into_iter().map(sum).collect()
    }

    /// Ends the sending of a sum. If it certainly did not run, it waits `again`.
    pub(super) fn finish(&mut self, charge: &Charge, serial: u64, again: bool) {
        let id = (charge.counter, serial);
        if let Some(entry) = self.entries.get_mut(&id) {
            let credits = charge.made.as_ref().filter(|_| again).map_or(0, |made| made.credits);
            let sent = std::mem::take(&mut entry.sending);
            let sum = if credits == 0 && (entry.is_sending_first || entry.first != 0) {
                &mut entry.first
            } else {
                &mut entry.waiting
            };
            add(sum, if again { sent } else { 0 });
            entry.made.credits = (entry.made.credits + credits).min(entry.waiting.min(0).unsigned_abs());
            self.remove_if_empty(id);
        }
    }

    pub(super) fn restart(&mut self, counter: CounterId) {
        self.entries.range_mut(sums_of(counter)).for_each(|(_, entry)| entry.is_reset = true);
    }

    /// Drops what still waits for a counter that has been reset.
    pub(super) fn clear(&mut self, counter: CounterId) {
        for id in Vec::from_iter(self.entries.range(sums_of(counter)).map(|(id, _)| *id)) {
            self.entries
                .entry(id)
                .and_modify(|entry| (entry.first, entry.waiting, entry.made.credits) = (0, 0, 0));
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

impl Entry {
    /// Whether units that were `made` under this `quota` can join the sum.
    fn takes(&self, quota: &Quota, made: Made) -> bool {
        const DAY_MS: u64 = 86_400_000;
        let own = self.limit.quota();
        let spends_alike = |quota: &Quota| (quota.credits() > 0).then(|| (quota.credits(), quota.limit()));
        !self.is_reset
            && (!quota.follows_a_bill() || self.made.first / DAY_MS == made.first / DAY_MS)
            && spends_alike(&own) == spends_alike(quota)
            && own.window(self.made.first).start == quota.window(made.first).start
    }
}

fn add(sum: &mut i64, units: i64) {
    *sum = (*sum + units).clamp(-(MAX_UNITS as i64), MAX_UNITS as i64);
}

fn sums_of(counter: CounterId) -> RangeInclusive<Id> {
    (counter, 0)..=(counter, u64::MAX)
}

/// Only one sum of an entry is on its way at a time, so that an answer says which one has arrived.
fn start_sending((&(_, serial), entry): (&Id, &mut Entry)) -> Option<Late> {
    if entry.sending != 0 {
        return None;
    }
    entry.is_sending_first = entry.first != 0;
    entry.sending =
        std::mem::take(if entry.is_sending_first { &mut entry.first } else { &mut entry.waiting });
    let credits = if entry.is_sending_first { 0 } else { std::mem::take(&mut entry.made.credits) };
    let made = Made { credits, ..entry.made };
    Some(Late {
        charge: Charge::new(&entry.limit, &entry.key).cost(entry.sending.unsigned_abs()).made(Some(made)),
        made,
        serial,
        is_refund: entry.sending < 0,
    })
}
