//! Packs queued requests into as few commands as Redis allows, and unpacks the answers.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};
use redis::{Cmd, Value};
use smallvec::{SmallVec, smallvec};

use super::{
    failure::{Failure, unreadable},
    job::{Job, Passage, Reply, Request},
    script::{self, Part, Rows, Run},
    settings::Settings,
};
use crate::{
    charge::{Charge, CounterId},
    error::{StoreError, StoreErrorKind},
    quota::Quota,
    store::{Answer, Operation},
};

/// One command, and the requests that it answers.
pub(super) struct Batch {
    pub(super) passage: Passage,
    is_reset: bool,
    manual_time: Option<u64>,
    /// The names of the keys, end to end.
    names: Vec<u8>,
    keys: Vec<Range<usize>>,
    quotas: Vec<(Quota, u64)>,
    entries: Vec<Entry>,
    /// For each counter, its place in `keys` and the last entry that names it.
    counters: HashMap<CounterId, (usize, usize)>,
}

/// Equal requests, which travel as one.
struct Entry {
    operation: Operation,
    parts: SmallVec<[Part; 1]>,
    /// Places in the call's replies.
    callers: SmallVec<[usize; 2]>,
}

/// Sorts `jobs` into batches: usually one, and on Cluster one for each slot.
pub(super) fn pack(jobs: Vec<Job>, prefix: &str) -> (Vec<Batch>, Vec<Reply>) {
    let (mut batches, mut replies) = (Vec::<Batch>::new(), Vec::with_capacity(jobs.len()));
    let (mut places, mut room) = (HashMap::new(), jobs.len());
    for Job { request, reply } in jobs {
        // Nothing overtakes a reset, or a request from another time.
        let is_reset = request.operation == Operation::Reset;
        if is_reset
            || batches.last().is_some_and(|last| last.is_reset || last.manual_time != request.manual_time)
        {
            places.clear();
        }
        let alone = request.charges.first().filter(|_| request.passage != Passage::Shared);
        let together = (request.slot, request.passage, alone.map(|charge| charge.counter));
        let place = *places.entry(together).or_insert(batches.len());
        if place == batches.len() {
            batches.push(Batch::new(&request, std::mem::replace(&mut room, 1)));
        }
        batches[place].add(&request, replies.len(), prefix);
        replies.push(reply);
    }
    (batches, replies)
}

impl Batch {
    fn new(first: &Request, room: usize) -> Self {
        Self {
            passage: first.passage,
            is_reset: first.operation == Operation::Reset,
            manual_time: first.manual_time,
            names: Vec::with_capacity(room * 64),
            keys: Vec::with_capacity(room),
            quotas: Vec::new(),
            entries: Vec::with_capacity(room),
            counters: HashMap::with_capacity(room),
        }
    }

    fn add(&mut self, request: &Request, caller: usize, prefix: &str) {
        if let Some(twin) = self.twin(request) {
            return self.entries[twin].callers.push(caller);
        }
        let parts = request.charges.iter().map(|charge| self.part(charge, prefix)).collect();
        self.entries.push(Entry { operation: request.operation, parts, callers: smallvec![caller] });
    }

    /// An equal entry that `request` can join without overtaking anything on its keys.
    fn twin(&self, request: &Request) -> Option<usize> {
        let &(_, place) = self.counters.get(&request.charges.first()?.counter)?;
        let entry = &self.entries[place];
        let same = |(charge, part): (&Charge, &Part)| {
            self.counters.get(&charge.counter) == Some(&(part.key, place))
                && (charge.cost, (charge.quota(), charge.limit.block_ms()))
                    == (part.cost, self.quotas[part.quota])
        };
        let equal = entry.operation == request.operation
            && !request.is_correction()
            && entry.parts.len() == request.charges.len()
            && request.charges.iter().zip(&entry.parts).all(same);
        equal.then_some(place)
    }

    fn part(&mut self, charge: &Charge, prefix: &str) -> Part {
        let (key, latest) = self.counters.entry(charge.counter).or_insert_with(|| {
            let start = self.names.len();
            script::write_key(&mut self.names, prefix, charge);
            self.keys.push(start..self.names.len());
            (self.keys.len() - 1, 0)
        });
        *latest = self.entries.len();
        let wanted = (charge.quota(), charge.limit.block_ms());
        let quota = self.quotas.iter().position(|quota| *quota == wanted).unwrap_or_else(|| {
            self.quotas.push(wanted);
            self.quotas.len() - 1
        });
        Part { key: *key, quota, cost: charge.cost }
    }

    pub(super) fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn command(&self, settings: &Settings, with_body: bool) -> Cmd {
        let (mut quotas, mut parts) = (Vec::new(), Vec::with_capacity(self.entries.len() * 24));
        for &(quota, block_ms) in &self.quotas {
            script::write_quota(&mut quotas, quota, block_ms);
        }
        for entry in &self.entries {
            for (n, part) in (1..).zip(&entry.parts) {
                script::write_part(
                    &mut parts,
                    entry.operation,
                    part,
                    n == entry.parts.len(),
                    entry.callers.len(),
                );
            }
        }
        // A plain DEL also works when memory is full, and on a key that the script cannot read.
        let mut command = match self.is_reset {
            true => redis::cmd("DEL"),
            false => script::command(with_body, self.keys.len(), self.names.len() + parts.len()),
        };
        for key in &self.keys {
            command.arg(&self.names[key.clone()]);
        }
        if !self.is_reset {
            command.arg(script::clock_record(&settings.clock, self.manual_time)).arg(quotas).arg(parts);
        }
        command
    }

    /// Answers every request in the batch from Redis's `reply`.
    pub(super) fn deliver(
        &self,
        reply: &Value,
        server: &str,
        replies: &mut [Reply],
    ) -> Result<(), StoreError> {
        if self.is_reset {
            self.callers().for_each(|caller| replies[caller].send(Ok(Answer::default())));
            return Ok(());
        }
        let mut rows = Rows::new(reply).ok_or_else(|| unreadable(server))?;
        let delivered =
            self.entries.iter().try_for_each(|entry| self.deliver_entry(entry, &mut rows, replies));
        delivered.ok_or_else(|| unreadable(server))
    }

    /// Fails the requests that have no answer yet.
    pub(super) fn fail(&self, failure: &Failure, replies: &mut [Reply]) {
        self.callers().for_each(|caller| replies[caller].send(Err(failure.clone())));
    }

    fn callers(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().flat_map(|entry| entry.callers.iter().copied())
    }

    fn deliver_entry(&self, entry: &Entry, rows: &mut Rows<'_>, replies: &mut [Reply]) -> Option<()> {
        let mut waiting = &entry.callers[..];
        while !waiting.is_empty() {
            let run = rows.next_run(entry.parts.len())?;
            let count = if let Run::Admitted(count, _) = run { count } else { waiting.len() };
            let (callers, rest) = waiting.split_at_checked(count)?;
            for (later, &caller) in (0..count as u64).rev().zip(callers) {
                replies[caller].send(match &run {
                    Run::Admitted(_, readings) => {
                        let mut readings = readings.clone();
                        for (reading, part) in readings.iter_mut().zip(&entry.parts) {
                            reading.remaining += later * part.cost;
                        }
                        Ok(Answer { admitted: true, readings })
                    }
                    Run::Rest(readings) => Ok(Answer { admitted: false, readings: readings.clone() }),
                    Run::BadKey => Err(self.bad_key(entry, rows.fault).into()),
                });
            }
            waiting = rest;
        }
        Some(())
    }

    fn bad_key(&self, entry: &Entry, fault: &[u8]) -> StoreError {
        let name = |part: &Part| String::from_utf8_lossy(&self.names[self.keys[part.key].clone()]);
        let keys = entry.parts.iter().map(name).collect::<Vec<_>>().join(" or ");
        let fault = String::from_utf8_lossy(fault);
        StoreError::new(
            StoreErrorKind::BadKey,
            format!("cannot use the Redis key {keys} ({fault}); reset or delete it"),
        )
    }
}
