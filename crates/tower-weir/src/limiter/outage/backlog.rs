//! The usage of long windows that Redis has not received yet, summed by counter and window.
//!
//! A billing period's usage is also kept apart by UTC day, and by the credits that it may take. So Redis dates it and
//! takes credits for it as it would have without the outage.

use std::{
    collections::{BTreeMap, btree_map},
    ops::{Bound, RangeInclusive},
};

use super::interner::Interner;
use crate::{
    model::{Charge, CounterId, Key, Limit, MAX_UNITS, Made, Quota},
    store::Operation,
};

/// The memory that an entry takes, including its part of the tree.
const ENTRY_BYTES: usize = 240;

/// A counter, and a serial number that rises with each new entry.
type Id = (CounterId, u64);

pub(super) struct Backlog {
    entries: BTreeMap<Id, Entry>,
    limits: Interner,
    bytes: usize,
    max_bytes: usize,
    /// Where the last page ended. The next page starts there, so that the counters of a shard that is still down do
    /// not hold up the others.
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
    /// These units include a refund that may be more than the key has used. Redis stops such a refund at zero, so
    /// they are sent first and alone, where they cannot cancel later usage.
    first: i64,
    waiting: i64,
    /// The units in flight. They stay here until Redis answers, because they still count if the call fails.
    sending: i64,
    is_sending_first: bool,
    /// A billing period's units from before a reset are still sent for the invoice, but they no longer count against
    /// the limit here.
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

/// The summed units of one entry, on their way to Redis.
pub(super) struct Adjustment {
    /// Its cost is the number of units, whether they are charged or refunded.
    pub(super) charge: Charge,
    pub(super) made: Made,
    pub(super) serial: u64,
    pub(super) is_refund: bool,
}

impl Adjustment {
    pub(super) fn operation(&self) -> Operation {
        Operation::CatchUp { serial: self.serial, is_refund: self.is_refund }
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
        self.entries.range(entries_of(counter)).next().is_some()
    }

    /// Notes the time at which Redis counted an adjustment. If this machine's clock is fast, that time can be before
    /// the start of the window in which this instance dated it.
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

    /// A counter's pending adjustments in order, each with its quota, its units and its times.
    pub(super) fn adjustments(&self, counter: CounterId) -> impl Iterator<Item = (Quota, i64, Made)> {
        self.entries.range(entries_of(counter)).filter(|(_, entry)| !entry.is_reset).flat_map(|(_, entry)| {
            let quota = entry.limit.quota();
            let plain = Made { credits: 0, ..entry.made };
            [(quota, entry.sending, plain), (quota, entry.first, plain), (quota, entry.waiting, entry.made)]
        })
    }

    /// Adds a change to the counter's entry. Returns false if the backlog has no room for it.
    pub(super) fn add(&mut self, charge: &Charge, made: Made, change: Change) -> bool {
        let known = self
            .entries
            .range(entries_of(charge.counter))
            .rfind(|(_, entry)| entry.takes(&charge.quota(), made));
        let id = known.map_or((charge.counter, self.serial), |(id, _)| *id);
        let entry = match self.entries.entry(id) {
            btree_map::Entry::Occupied(entry) if entry.get().limit.is_like(&charge.limit) => entry.into_mut(),
            btree_map::Entry::Vacant(_) if self.bytes >= self.max_bytes => return change.units() == 0,
            place => {
                // The entry takes the newest plan, whose window may end later.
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

    /// Marks one counter's adjustments as being sent, and returns them.
    pub(super) fn take(&mut self, counter: CounterId) -> Vec<Adjustment> {
        self.entries.range_mut(entries_of(counter)).filter_map(start_sending).collect()
    }

    /// Marks up to `max_count` adjustments as being sent, and returns them. Each call goes on where the last one
    /// stopped.
    pub(super) fn take_page(&mut self, max_count: usize) -> Vec<Adjustment> {
        let after = self.cursor.map_or(Bound::Unbounded, Bound::Excluded);
        let mut page = Vec::from_iter(
            self.entries.range_mut((after, Bound::Unbounded)).filter_map(start_sending).take(max_count),
        );
        if page.len() < max_count {
            let rest = max_count - page.len();
            page.extend(self.entries.iter_mut().filter_map(start_sending).take(rest));
        }
        self.cursor = page.last().map(|adjustment| (adjustment.charge.counter, adjustment.serial));
        page
    }

    /// Empties the backlog. Returns the limit and key of each entry, with its window's start and its units.
    pub(super) fn drain(&mut self) -> Vec<(Limit, Key, u64, i64)> {
        self.bytes = 0;
        let sum = |(_, entry): (Id, Entry)| {
            let start = entry.limit.quota().window(entry.made.first).start;
            (entry.limit, entry.key, start, entry.sending + entry.first + entry.waiting)
        };
        std::mem::take(&mut self.entries).into_iter().map(sum).collect()
    }

    /// Ends the sending of an adjustment. Set `again` if it certainly did not run, and its units then wait for
    /// another try.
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
        self.entries.range_mut(entries_of(counter)).for_each(|(_, entry)| entry.is_reset = true);
    }

    /// Drops what still waits for a counter that has been reset.
    pub(super) fn clear(&mut self, counter: CounterId) {
        for id in Vec::from_iter(self.entries.range(entries_of(counter)).map(|(id, _)| *id)) {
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
    /// Whether units that were `made` under this `quota` can be added to this entry.
    fn takes(&self, quota: &Quota, made: Made) -> bool {
        const DAY_MS: u64 = 86_400_000;
        let own = self.limit.quota();
        let spends_alike = |quota: &Quota| (quota.credits() > 0).then(|| (quota.credits(), quota.limit()));
        !self.is_reset
            && (!quota.is_billing_period() || self.made.first / DAY_MS == made.first / DAY_MS)
            && spends_alike(&own) == spends_alike(quota)
            && own.window(self.made.first).start == quota.window(made.first).start
    }
}

fn add(sum: &mut i64, units: i64) {
    *sum = (*sum + units).clamp(-(MAX_UNITS as i64), MAX_UNITS as i64);
}

fn entries_of(counter: CounterId) -> RangeInclusive<Id> {
    (counter, 0)..=(counter, u64::MAX)
}

/// An entry has only one adjustment in flight at a time, so that a reply shows which one has arrived.
fn start_sending((&(_, serial), entry): (&Id, &mut Entry)) -> Option<Adjustment> {
    if entry.sending != 0 {
        return None;
    }
    entry.is_sending_first = entry.first != 0;
    entry.sending =
        std::mem::take(if entry.is_sending_first { &mut entry.first } else { &mut entry.waiting });
    let credits = if entry.is_sending_first { 0 } else { std::mem::take(&mut entry.made.credits) };
    let made = Made { credits, ..entry.made };
    Some(Adjustment {
        charge: Charge::new(&entry.limit, &entry.key).cost(entry.sending.unsigned_abs()).made(Some(made)),
        made,
        serial,
        is_refund: entry.sending < 0,
    })
}
