//! Packs queued requests into as few commands as Redis allows, and unpacks the answers.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};
use redis::{Cmd, Value};
use smallvec::{SmallVec, smallvec};

use super::{
    failure::{Failure, bad_key, unreadable},
    job::{Job, Passage, Reply, Request},
    script::{self, Part, Row, Rows, Terms},
    settings::Settings,
};
use crate::{
    charge::Charge,
    error::StoreError,
    identity::CounterId,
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
    quotas: Vec<Terms>,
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
        let parts = request
            .charges
            .iter()
            .enumerate()
            .map(|(place, charge)| self.part(charge, place, prefix))
            .collect();
        self.entries.push(Entry { operation: request.operation, parts, callers: smallvec![caller] });
    }

    /// An equal entry that `request` can join without overtaking anything on its keys.
    fn twin(&self, request: &Request) -> Option<usize> {
        let &(_, place) = self.counters.get(&request.charges.first()?.counter)?;
        let entry = &self.entries[place];
        let same = |(n, (charge, part)): (usize, (&Charge, &Part))| {
            self.counters.get(&charge.counter) == Some(&(part.key, place))
                && (charge.cost, Terms::new(charge, n)) == (part.cost, self.quotas[part.quota])
        };
        let equal = entry.operation == request.operation
            && !request.is_correction()
            && entry.parts.len() == request.charges.len()
            && request.charges.iter().zip(&entry.parts).enumerate().all(same);
        equal.then_some(place)
    }

    fn part(&mut self, charge: &Charge, place: usize, prefix: &str) -> Part {
        let (key, latest) = self.counters.entry(charge.counter).or_insert_with(|| {
            let start = self.names.len();
            charge.limit.series().write_redis_key(&mut self.names, prefix, &charge.key);
            self.keys.push(start..self.names.len());
            (self.keys.len() - 1, 0)
        });
        *latest = self.entries.len();
        let wanted = Terms::new(charge, place);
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
        let keys = self.keys.iter().map(|key| &self.names[key.clone()]);
        if self.is_reset {
            // A plain DEL also works when memory is full, and on a key that the script cannot read.
            let mut command = redis::cmd("DEL");
            command.arg(Vec::from_iter(keys));
            return command;
        }
        let (mut quotas, mut parts) = (Vec::new(), Vec::with_capacity(self.entries.len() * 24));
        self.quotas.iter().for_each(|terms| terms.write(&mut quotas));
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
        let mut command = script::command(with_body, self.keys.len(), self.names.len() + parts.len());
        for key in keys {
            command.arg(key);
        }
        command.arg(script::clock_record(&settings.clock, self.manual_time)).arg(quotas).arg(parts);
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
        let mut answers = Vec::new();
        let delivered = self
            .entries
            .iter()
            .try_for_each(|entry| self.deliver_entry(entry, &mut rows, &mut answers, replies));
        delivered.ok_or_else(|| unreadable(server))
    }

    /// Fails the requests that have no answer yet.
    pub(super) fn fail(&self, failure: &Failure, replies: &mut [Reply]) {
        self.callers().for_each(|caller| replies[caller].send(Err(failure.clone())));
    }

    fn callers(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().flat_map(|entry| entry.callers.iter().copied())
    }

    /// `answers` is scratch space.
    fn deliver_entry(
        &self,
        entry: &Entry,
        rows: &mut Rows<'_>,
        answers: &mut Vec<Answer>,
        replies: &mut [Reply],
    ) -> Option<()> {
        answers.resize_with(entry.callers.len(), Answer::default);
        for part in entry.parts.iter().rev() {
            let mut waiting = &mut answers[..];
            while !waiting.is_empty() {
                let (admitted, count, mut reading) = match rows.next()? {
                    Row::Admitted(count, reading) => (true, count, reading),
                    Row::Rest(reading) => (false, waiting.len(), reading),
                    Row::BadKey => {
                        let failure = Failure::from(self.bad_key(entry, rows.fault));
                        entry.callers.iter().for_each(|&caller| replies[caller].send(Err(failure.clone())));
                        answers.clear();
                        return Some(());
                    }
                };
                let run;
                (run, waiting) = waiting.split_at_mut_checked(count)?;
                for answer in run.iter_mut().rev() {
                    answer.admitted = admitted;
                    answer.readings.insert(0, reading);
                    reading.remaining += if admitted { part.cost } else { 0 };
                }
            }
        }
        entry
            .callers
            .iter()
            .zip(answers.drain(..))
            .for_each(|(&caller, answer)| replies[caller].send(Ok(answer)));
        Some(())
    }

    fn bad_key(&self, entry: &Entry, fault: &[u8]) -> StoreError {
        let name = |part: &Part| String::from_utf8_lossy(&self.names[self.keys[part.key].clone()]);
        let keys = entry.parts.iter().map(name).collect::<Vec<_>>().join(" or ");
        bad_key(&keys, &String::from_utf8_lossy(fault))
    }
}
