//! The one queue of the adjustments that Redis has not confirmed. Those that have to wait are merged, so that an outage
//! takes about one entry for each counter. It does no I/O and reads no clock.

use std::{
    collections::BTreeMap,
    ops::{Bound, RangeInclusive},
};

use super::adjustment::Adjustment;
use crate::{
    model::{Charge, CounterId, Interner, StoreError, StoreErrorKind},
    store::Operation,
};

/// The memory that an entry takes, including its part of the tree.
const ENTRY_BYTES: usize = 256;
/// This fraction of the room is kept for keys that Redis has told of, so that a flood of new keys cannot take it all.
const RESERVE_DIVISOR: usize = 8;
/// Adjustments that are sent at once take none of the backlog's bytes, so their number is bounded instead.
const MAX_IN_FLIGHT: usize = 32_768;
/// A search for an entry to merge with looks at so many of the counter's entries.
const MERGE_CANDIDATES: usize = 16;

/// A counter, and a serial number that rises with each new adjustment.
pub(super) type Id = (CounterId, u64);

pub(super) struct Backlog {
    waiting: BTreeMap<Id, Entry>,
    /// These stay until Redis answers, because they still count if the call fails.
    in_flight: BTreeMap<Id, Entry>,
    /// Usage under a quota that is only a guess, by the limit's name and the key. It is not sent while it is here.
    without_plan: BTreeMap<Id, Entry>,
    /// How many of those have a short quota. Unless the real plan has a long one, they are never sent.
    short_without_plan: usize,
    /// How many callers have asked that nothing more be sent, so that they can log what is left.
    pub(super) pauses: usize,
    limits: Interner,
    bytes: usize,
    max_bytes: usize,
    /// How many entries have had to wait.
    postponed: usize,
    /// Where the last page ended. The next page starts there, so that the counters of a shard that is still down do
    /// not hold up the others.
    cursor: Option<Id>,
    serial: u64,
    /// This holds counters only after an outage across a window's boundary, and only until the next such one.
    early: BTreeMap<CounterId, EarlyUsage>,
}

struct Entry {
    adjustment: Adjustment,
    /// This is 0 until the entry has had to wait.
    bytes: u32,
    /// Whether its call has failed without an answer, and is being resolved.
    is_unconfirmed: bool,
}

impl Entry {
    fn new(adjustment: Adjustment) -> Self {
        Self { adjustment, bytes: 0, is_unconfirmed: false }
    }
}

/// Usage that Redis has counted in the window before the one in which this instance admitted it. A refund must follow
/// it there.
struct EarlyUsage {
    dated: RangeInclusive<u64>,
    counted_at: u64,
}

/// An adjustment that is marked as in flight. It must come back to [`Backlog::finish`] or [`Backlog::put_back`].
pub(super) struct Outgoing {
    pub(super) id: Id,
    pub(super) operation: Operation,
    pub(super) charge: Charge,
    pub(super) is_first_try: bool,
    pub(super) has_expired: bool,
}

/// An adjustment that the backlog has no room for.
pub(super) struct Full(pub(super) Box<Adjustment>);

impl Backlog {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            waiting: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            without_plan: BTreeMap::new(),
            short_without_plan: 0,
            pauses: 0,
            limits: Interner::default(),
            bytes: 0,
            max_bytes,
            postponed: 0,
            cursor: None,
            serial: 0,
            early: BTreeMap::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.len() + self.in_flight.len() + self.without_plan.len() - self.short_without_plan
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn without_plan(&self) -> usize {
        self.without_plan.len()
    }

    pub(super) fn postponed(&self) -> usize {
        self.postponed
    }

    pub(super) fn has(&self, counter: CounterId) -> bool {
        self.of_counter(counter).next().is_some()
    }

    /// The serial number of the newest adjustment.
    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// Whether the counter has an adjustment with this serial number, or an earlier one.
    pub(super) fn has_up_to(&self, (counter, serial): Id) -> bool {
        self.of_counter(counter).any(|(id, _)| id.1 <= serial)
    }

    /// Whether any adjustment is in a call that has not ended, or in the queue for one.
    pub(super) fn is_sending(&self) -> bool {
        self.in_flight.values().any(|entry| !entry.is_unconfirmed)
    }

    /// Every adjustment, with its serial number and whether it is in flight.
    pub(super) fn all(&mut self) -> impl Iterator<Item = (u64, &mut Adjustment, bool)> {
        let in_flight = self.in_flight.iter_mut().map(|(id, entry)| (id.1, &mut entry.adjustment, true));
        let without_plan =
            self.without_plan.iter_mut().filter(|(_, entry)| entry.adjustment.limit.quota().catches_up());
        let others = self.waiting.iter_mut().chain(without_plan);
        in_flight.chain(others.map(|(id, entry)| (id.1, &mut entry.adjustment, false)))
    }

    pub(super) fn in_flight(&mut self, id: Id) -> Option<&mut Adjustment> {
        self.in_flight.get_mut(&id).map(|entry| &mut entry.adjustment)
    }

    /// The counter's adjustments that count against its limit, in the order in which they were made.
    pub(super) fn counting(&self, counter: CounterId) -> impl Iterator<Item = &Adjustment> {
        let mut entries = Vec::from_iter(self.of_counter(counter));
        entries.sort_unstable_by_key(|(id, _)| **id);
        entries.into_iter().map(|(_, entry)| &entry.adjustment).filter(|adjustment| !adjustment.is_reset)
    }

    /// Adds an adjustment for its first try, and returns it if it can be sent now.
    pub(super) fn submit(
        &mut self,
        counter: CounterId,
        mut adjustment: Adjustment,
        now: u64,
    ) -> Result<Option<Outgoing>, Full> {
        let id = self.next_id(counter);
        if self.in_flight.len() >= MAX_IN_FLIGHT || self.pauses > 0 {
            let problem = "too many adjustments are on their way to Redis, so this one is sent later";
            adjustment.postpone(Some(&StoreError::new(StoreErrorKind::Overloaded, problem)));
        } else if !self.is_held(id, &adjustment) {
            return Ok(Some(self.start(id, Entry::new(adjustment), now)));
        }
        self.store(id, Entry::new(adjustment)).map(|()| None)
    }

    /// Adds an adjustment that waits until Redis is available again.
    pub(super) fn add(&mut self, counter: CounterId, mut adjustment: Adjustment) -> Result<(), Full> {
        let id = self.next_id(counter);
        adjustment.postpone(None);
        // It may refund usage that is itself still here.
        adjustment.waits_for_usage = adjustment.units < 0;
        self.store(id, Entry::new(adjustment))
    }

    /// Adds a request's charge whose call has had no answer. It stays in flight until the call is resolved.
    pub(super) fn add_unconfirmed(&mut self, counter: CounterId, adjustment: Adjustment) -> Id {
        let id = self.next_id(counter);
        self.in_flight.insert(id, Entry { is_unconfirmed: true, ..Entry::new(adjustment) });
        id
    }

    /// Notes that an adjustment's call has had no answer, and ends its first try.
    pub(super) fn mark_unconfirmed(&mut self, id: Id, error: &StoreError) {
        if let Some(entry) = self.in_flight.get_mut(&id) {
            entry.is_unconfirmed = true;
            entry.adjustment.postpone(Some(error));
        }
    }

    /// Adds usage that waits until its key's plan is known. `name` stands for the key under the limit's name.
    pub(super) fn add_without_plan(&mut self, name: CounterId, adjustment: Adjustment) -> Result<(), Full> {
        let latest =
            self.without_plan.range_mut(ids_of(name)).next_back().map(|(_, entry)| &mut entry.adjustment);
        // The real window is not known, so only usage of the same minute is certain enough to share one.
        let is_close = |one: &Adjustment| one.made.first / 60_000 == adjustment.made.first / 60_000;
        if let Some(latest) = latest.filter(|one| is_close(one) && one.units > 0 && one.once.is_none()) {
            latest.merge(&adjustment);
            return Ok(());
        }
        let id = self.next_id(name);
        let entry = self.take_room(Entry::new(adjustment))?;
        self.short_without_plan += usize::from(!entry.adjustment.limit.quota().catches_up());
        self.without_plan.insert(id, entry);
        Ok(())
    }

    /// Removes the usage that has waited for one key's plan, or else all that `is_due`.
    pub(super) fn take_without_plan(
        &mut self,
        name: Option<CounterId>,
        is_due: impl Fn(&Adjustment) -> bool,
    ) -> Vec<Adjustment> {
        let entries = match name {
            Some(name) => self.without_plan.range(ids_of(name)),
            None => self.without_plan.range(..),
        };
        let ids = Vec::from_iter(entries.filter(|(_, entry)| is_due(&entry.adjustment)).map(|(id, _)| *id));
        let entries = Vec::from_iter(ids.iter().filter_map(|id| self.without_plan.remove(id)));
        self.short_without_plan -=
            entries.iter().filter(|entry| !entry.adjustment.limit.quota().catches_up()).count();
        entries.into_iter().map(|entry| self.release(entry)).collect()
    }

    /// Marks the counter's waiting adjustments as in flight, and returns them in order.
    pub(super) fn take(&mut self, counter: CounterId, now: u64) -> Vec<Outgoing> {
        let ids = Vec::from_iter(self.waiting.range(ids_of(counter)).map(|(id, _)| *id));
        self.take_each(ids, now)
    }

    /// Does the same for up to `max_count` adjustments of any counters. Each call goes on where the last one stopped.
    pub(super) fn take_page(&mut self, max_count: usize, now: u64) -> Vec<Outgoing> {
        let after_cursor = (self.cursor.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let from_cursor = self.waiting.range(after_cursor).chain(&self.waiting);
        let ids = Vec::from_iter(from_cursor.take(max_count.min(self.waiting.len())).map(|(id, _)| *id));
        // A page never starts among a counter's adjustments, as their order decides which of them take credits.
        self.cursor = ids.last().map(|(counter, _)| (*counter, u64::MAX));
        self.take_each(ids, now)
    }

    /// Removes an adjustment that was in flight, because it has run or is given up.
    pub(super) fn finish(&mut self, id: Id) -> Option<Adjustment> {
        let entry = self.in_flight.remove(&id)?;
        Some(self.release(entry))
    }

    /// Takes back an adjustment that certainly did not run. The refunds that were held behind it fail their first try
    /// with it. Returns the adjustments that there is no room for.
    pub(super) fn put_back(&mut self, id: Id, error: &StoreError) -> Vec<Full> {
        let Some(mut failed) = self.in_flight.remove(&id) else { return Vec::new() };
        failed.is_unconfirmed = false;
        failed.adjustment.unserved = 0;
        // If the log has it, that is as a call in doubt, which is not recovered.
        failed.adjustment.is_logged = false;
        let later = self.waiting.range(id..=(id.0, u64::MAX));
        let held = later.filter(|(_, entry)| entry.adjustment.waiter.is_some()).map(|(id, _)| *id);
        let held = Vec::from_iter(held);

        let mut entries = vec![(id, failed)];
        entries.extend(held.iter().filter_map(|id| self.waiting.remove_entry(id)));
        let store = |(id, mut entry): (Id, Entry)| {
            entry.adjustment.postpone(Some(error));
            self.store(id, entry).err()
        };
        entries.into_iter().filter_map(store).collect()
    }

    /// Notes that a billing period is being reset.
    pub(super) fn restart(&mut self, counter: CounterId) {
        let entries =
            self.waiting.range_mut(ids_of(counter)).chain(self.in_flight.range_mut(ids_of(counter)));
        entries.for_each(|(_, entry)| entry.adjustment.is_reset = true);
    }

    /// Drops what still waits for a counter that is being deleted.
    pub(super) fn clear(&mut self, counter: CounterId) {
        while let Some((&id, _)) = self.waiting.range(ids_of(counter)).next() {
            self.remove_waiting(id);
        }
    }

    /// Empties the backlog.
    pub(super) fn drain(&mut self) {
        let mut entries = std::mem::take(&mut self.in_flight);
        entries.append(&mut self.waiting);
        entries.append(&mut self.without_plan);
        self.short_without_plan = 0;
        for entry in entries.into_values() {
            self.release(entry);
        }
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
        let early = self.early.get(&counter).filter(|early| early.dated.contains(&time));
        early.map_or(time, |early| early.counted_at)
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn next_id(&mut self, counter: CounterId) -> Id {
        (counter, self.next_serial())
    }

    fn of_counter(&self, counter: CounterId) -> impl Iterator<Item = (&Id, &Entry)> {
        self.in_flight.range(ids_of(counter)).chain(self.waiting.range(ids_of(counter)))
    }

    /// Whether the adjustment is a refund that must wait for earlier usage.
    fn is_held(&self, id: Id, adjustment: &Adjustment) -> bool {
        let is_earlier_usage = |(other, entry): (&Id, &Entry)| *other < id && entry.adjustment.units > 0;
        adjustment.waits_for_usage && self.of_counter(id.0).any(is_earlier_usage)
    }

    fn take_each(&mut self, ids: Vec<Id>, now: u64) -> Vec<Outgoing> {
        if self.pauses > 0 {
            return Vec::new();
        }
        let take = |id: Id| {
            self.waiting.get(&id).filter(|entry| !self.is_held(id, &entry.adjustment))?;
            let entry = self.waiting.remove(&id)?;
            Some(self.start(id, entry, now))
        };
        ids.into_iter().filter_map(take).collect()
    }

    fn start(&mut self, id: Id, entry: Entry, now: u64) -> Outgoing {
        let (operation, charge) = entry.adjustment.to_call();
        let is_first_try = entry.adjustment.waiter.is_some();
        let has_expired = entry.adjustment.has_expired(now);
        self.in_flight.insert(id, entry);
        Outgoing { id, operation, charge, is_first_try, has_expired }
    }

    /// Makes an entry wait, as part of an earlier one if the two can be merged.
    fn store(&mut self, id: Id, entry: Entry) -> Result<(), Full> {
        if let Some(earlier_id) = self.find_merge_target(id, &entry.adjustment)
            && let Some(mut earlier) = self.waiting.remove(&earlier_id)
        {
            let later = self.release(entry);
            earlier.adjustment.merge(&later);
            // The entry takes the newest plan, whose window may end later.
            if !earlier.adjustment.limit.is_like(&later.limit) {
                earlier.adjustment.limit = self.limits.intern(&later.limit).0;
            }
            return self.store(earlier_id, earlier);
        }
        if entry.adjustment.units == 0 {
            self.release(entry);
            return Ok(());
        }
        let entry = self.take_room(entry)?;
        self.waiting.insert(id, entry);
        Ok(())
    }

    /// Counts an entry's memory, unless that is counted already.
    fn take_room(&mut self, mut entry: Entry) -> Result<Entry, Full> {
        if entry.bytes > 0 {
            return Ok(entry);
        }
        let reserve = if entry.adjustment.is_new_key { self.max_bytes / RESERVE_DIVISOR } else { 0 };
        if self.bytes + reserve >= self.max_bytes {
            return Err(Full(Box::new(entry.adjustment)));
        }
        let (limit, limit_size) = self.limits.intern(&entry.adjustment.limit);
        let id_size = entry.adjustment.once.as_deref().map_or(0, size_of_val);
        entry.adjustment.limit = limit;
        entry.bytes = (ENTRY_BYTES + limit_size + id_size) as u32;
        self.bytes += entry.bytes as usize;
        self.postponed += 1;
        Ok(entry)
    }

    fn find_merge_target(&self, id: Id, adjustment: &Adjustment) -> Option<Id> {
        let mut candidates = self.waiting.range((id.0, 0)..id).rev().take(MERGE_CANDIDATES);
        let (&earlier_id, earlier) =
            candidates.find(|(_, one)| one.adjustment.is_in_same_place(adjustment))?;
        // Merging must not move the adjustment ahead of one that is in flight.
        let would_overtake = self.in_flight.range(earlier_id..id).next().is_some();
        (earlier.adjustment.can_merge(adjustment) && !would_overtake).then_some(earlier_id)
    }

    fn remove_waiting(&mut self, id: Id) {
        if let Some(entry) = self.waiting.remove(&id) {
            self.release(entry);
        }
    }

    /// Frees the room of an entry that is in no map any more.
    fn release(&mut self, entry: Entry) -> Adjustment {
        self.bytes -= entry.bytes as usize;
        self.postponed -= usize::from(entry.bytes > 0);
        entry.adjustment
    }
}

fn ids_of(counter: CounterId) -> RangeInclusive<Id> {
    (counter, 0)..=(counter, u64::MAX)
}
