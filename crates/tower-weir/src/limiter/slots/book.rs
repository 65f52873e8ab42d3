//! The slots that this instance holds, and the statements that keep Redis right about them.
//!
//! It does no I/O and reads no clock. Each event gives the statements to send, and each of those must come back to
//! [`Book::stated`]. Times are milliseconds of a steady clock.
//!
//! An acquire that gets no answer may have been granted. While other acquires are under way, no statement can say
//! that it was not. So its holding is retired: new acquires go to a holding with another id, and the old holding is
//! exact again as soon as its acquires have ended.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use smallvec::SmallVec;

use crate::model::{Charge, CounterId, Limit, SlotHolding, Statement};

/// After a flush the process is likely to exit, so its holdings get this timeout. If it lives on, it renews them in
/// time.
const LEAVING_TIMEOUT_MS: u64 = 500;
const LEAVING_FOR_MS: u64 = 30_000;

pub(super) struct Book {
    /// The ids are secret hashes already, so the map needs no seed of its own.
    entries: HashMap<CounterId, Entry, FixedState>,
    /// The id for new holdings. No holding that has it is retired.
    id: u64,
    sequence: u64,
    released: u64,
}

struct Entry {
    /// Identifies the counter, under the limit that was last used with it.
    charge: Charge,
    /// All but the last are retired.
    lines: SmallVec<[Line; 1]>,
    leaving_until: u64,
}

/// A holding, and what Redis knows of it.
struct Line {
    holding: SlotHolding,
    is_retired: bool,
    may_be_in_redis: bool,
    /// Redis must get a statement with a higher sequence number than this.
    pending_since: Option<u64>,
    /// How many statements are on their way, besides those that go with acquires.
    under_way: u32,
    renew_at: u64,
}

/// What came of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// Redis has applied the statement, and granted any slots that were asked for.
    Done,
    Refused,
    NotRun,
    MayHaveRun,
}

/// Statements to send, each with a charge on its counter.
pub(super) type Statements = SmallVec<[(Charge, Statement); 1]>;

impl Book {
    pub(super) fn new(id: u64) -> Self {
        Self { entries: HashMap::default(), id, sequence: 0, released: 0 }
    }

    /// The slots of `charge` are about to be asked for. Gives their holding's id, the statement that goes with the
    /// acquire, and those that must go before it.
    pub(super) fn ask(&mut self, charge: &Charge, now: u64) -> (u64, Statement, Statements) {
        self.sequence += 1;
        let sequence = self.sequence;
        let line = self.open_line(charge, now);
        let id = line.holding.id;
        let statement = line.holding.statement(sequence);
        line.holding.ask(charge.cost);
        (id, statement, self.state(charge.counter, now, |line| line.is_retired && line.is_pending()))
    }

    /// Ends an acquire.
    pub(super) fn answered(&mut self, charge: &Charge, id: u64, reply: Reply, now: u64) -> Statements {
        let sequence = self.sequence;
        let Some(line) = self.line(charge.counter, id) else { return Statements::new() };
        line.holding.answer(charge.cost, reply == Reply::Done);
        line.may_be_in_redis |= reply != Reply::NotRun;
        line.is_retired |= reply == Reply::MayHaveRun;
        let is_retired = line.is_retired;
        if is_retired {
            line.pending_since = Some(sequence);
            self.id = self.id.wrapping_add(u64::from(self.id == id));
        }
        self.state(charge.counter, now, |line| {
            is_retired && line.holding.id == id && line.holding.is_certain()
        })
    }

    /// Holds the slots of `charge` without asking Redis, and gives their holding's id. They are stated when they are
    /// next due.
    pub(super) fn give(&mut self, charge: &Charge, now: u64) -> u64 {
        let sequence = self.sequence;
        let line = self.open_line(charge, now);
        line.holding.give(charge.cost);
        line.pending_since = Some(sequence);
        line.holding.id
    }

    pub(super) fn release(&mut self, charge: &Charge, id: u64, now: u64) -> Statements {
        let sequence = self.sequence;
        let Some(line) = self.line(charge.counter, id) else { return Statements::new() };
        line.holding.release(charge.cost);
        line.pending_since = Some(sequence);
        self.released = self.released.wrapping_add(charge.cost);
        self.state(charge.counter, now, |line| line.holding.id == id)
    }

    /// Ends a statement that was `sent` at that time.
    pub(super) fn stated(&mut self, charge: &Charge, statement: &Statement, reply: Reply, sent: u64) {
        let Some(entry) = self.entries.get_mut(&charge.counter) else { return };
        // The counter may have been used meanwhile under a limit with a shorter timeout.
        let renew_at = sent + timeout_of(&charge.limit).min(entry.timeout(sent)) / 2;
        if let Some(line) =
            entry.lines.iter_mut().find(|line| line.holding.statement(0).holding == statement.holding)
        {
            line.under_way = line.under_way.saturating_sub(1);
            line.may_be_in_redis |= reply != Reply::NotRun;
            if matches!(reply, Reply::Done | Reply::Refused) {
                line.pending_since.take_if(|since| *since < statement.sequence);
                line.renew_at = renew_at;
            }
        }
        self.state(charge.counter, sent, |_| false);
    }

    /// The counters that have something to [renew](Self::renew).
    pub(super) fn due(&self, now: u64) -> Vec<CounterId> {
        let due = self.entries.iter().filter(|(_, entry)| entry.lines.iter().any(|line| line.is_due(now)));
        due.map(|(counter, _)| *counter).collect()
    }

    pub(super) fn renew(&mut self, counter: CounterId, now: u64) -> Statements {
        self.state(counter, now, |line| line.is_due(now))
    }

    /// Redis may have lost any holding, or may soon let it expire.
    pub(super) fn mark_all_pending(&mut self) {
        let lines = self.entries.values_mut().flat_map(|entry| &mut entry.lines);
        lines.for_each(|line| line.pending_since = Some(self.sequence));
    }

    /// The process is about to exit, with what it holds now.
    pub(super) fn prepare_to_leave(&mut self, now: u64) {
        self.entries.values_mut().for_each(|entry| entry.leaving_until = now + LEAVING_FOR_MS);
        self.mark_all_pending();
    }

    /// The requests in flight are being cut off. Their slots are stated as free, and later events for them change nothing.
    pub(super) fn abandon(&mut self, now: u64) -> Statements {
        for line in self.entries.values_mut().flat_map(|entry| &mut entry.lines) {
            (line.holding, line.is_retired, line.may_be_in_redis) =
                (SlotHolding::new(line.holding.id, 0), true, true);
        }
        self.mark_all_pending();
        let counters = Vec::from_iter(self.entries.keys().copied());
        let closing = counters.into_iter().flat_map(|counter| self.state(counter, now, |_| true)).collect();
        *self = Self { sequence: self.sequence, ..Self::new(self.id.wrapping_add(1)) };
        closing
    }

    pub(super) fn held(&self, counter: CounterId) -> u64 {
        self.entries.get(&counter).map_or(0, |entry| entry.lines.iter().map(|line| line.holding.held()).sum())
    }

    pub(super) fn holds_any(&self) -> bool {
        self.entries.values().flat_map(|entry| &entry.lines).any(|line| line.holding.held() > 0)
    }

    /// How many holdings have a change that has not reached Redis.
    pub(super) fn pending(&self) -> usize {
        self.entries.values().flat_map(|entry| &entry.lines).filter(|line| line.is_pending()).count()
    }

    /// The shortest timeout of any holding.
    pub(super) fn shortest_timeout(&self, now: u64) -> Option<u64> {
        self.entries.values().map(|entry| entry.timeout(now)).min()
    }

    /// The line that takes new slots.
    fn open_line(&mut self, charge: &Charge, now: u64) -> &mut Line {
        let new = || Entry { charge: charge.clone(), lines: SmallVec::new(), leaving_until: 0 };
        let entry = self.entries.entry(charge.counter).or_insert_with(new);
        if timeout_of(&charge.limit) != timeout_of(&entry.charge.limit) {
            entry.charge = charge.clone();
        }
        entry.leaving_until = 0;
        let renew_at = now + entry.timeout(now) / 2;
        if entry.lines.last().is_none_or(|line| line.is_retired) {
            entry.lines.push(Line {
                holding: SlotHolding::new(self.id, self.released),
                is_retired: false,
                may_be_in_redis: false,
                pending_since: None,
                under_way: 0,
                renew_at,
            });
        }
        // The next statement of any line sets this timeout in Redis, and it may be shorter than the last.
        entry.lines.iter_mut().for_each(|line| line.renew_at = line.renew_at.min(renew_at));
        let last = entry.lines.len() - 1;
        &mut entry.lines[last]
    }

    fn line(&mut self, counter: CounterId, id: u64) -> Option<&mut Line> {
        self.entries.get_mut(&counter)?.lines.iter_mut().find(|line| line.holding.id == id)
    }

    /// Forgets the counter's lines that are over, and makes a statement of each other that `is_wanted`.
    fn state(&mut self, counter: CounterId, now: u64, is_wanted: impl Fn(&Line) -> bool) -> Statements {
        let mut statements = Statements::new();
        let Some(entry) = self.entries.get_mut(&counter) else { return statements };
        entry.lines.retain(|line| !line.is_over());
        let timeout = entry.timeout(now);
        for line in entry.lines.iter_mut().filter(|line| is_wanted(line)) {
            self.sequence += 1;
            line.under_way += 1;
            let is_closing = line.is_retired && line.holding.is_empty();
            let statement =
                line.holding.statement(if is_closing { Statement::CLOSING } else { self.sequence });
            let mut charge = entry.charge.clone();
            if timeout != timeout_of(&charge.limit) && !is_closing {
                charge.limit = charge.limit.with_slot_timeout_ms(timeout as u32);
            }
            statements.push((charge, statement));
        }
        if entry.lines.is_empty() {
            self.entries.remove(&counter);
        }
        statements
    }
}

impl Entry {
    fn timeout(&self, now: u64) -> u64 {
        let usual = timeout_of(&self.charge.limit);
        if now < self.leaving_until { usual.min(LEAVING_TIMEOUT_MS) } else { usual }
    }
}

impl Line {
    fn is_pending(&self) -> bool {
        self.pending_since.is_some()
    }

    fn is_due(&self, now: u64) -> bool {
        self.under_way == 0 && (self.is_pending() || self.renew_at <= now)
    }

    fn is_over(&self) -> bool {
        self.holding.is_empty() && self.under_way == 0 && !(self.is_pending() && self.may_be_in_redis)
    }
}

pub(super) fn timeout_of(limit: &Limit) -> u64 {
    limit.bounds().slot_timeout_ms.into()
}
