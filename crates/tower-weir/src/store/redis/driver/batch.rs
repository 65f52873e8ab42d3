//! One command that answers many jobs.

use std::{ops::Range, time::Duration};

use foldhash::{HashMap, HashMapExt};
use redis::{Cmd, Value};
use smallvec::{SmallVec, smallvec};

use super::{
    job::{Job, Queued, Sharing},
    receipt::Receipt,
    script::{self, Argument, Asked, ChargeRecord, Details, Header, QuotaRecord, Refusal, Rows, Tag},
};
use crate::{
    model::{Algorithm, Charge, Clock, CounterId, OnceId, StoreError, charge::Tenant, identity},
    store::{
        Answer, AnswerTime, Detail, Operation, Part,
        redis::failure::{Failure, bad_key},
    },
};

/// The kinds of extra keys. Those of state format 1 go by the numbers of their tags.
const CREDITS: u8 = u8::MAX;
const BLOCK_RECORD: u8 = u8::MAX - 1;

pub(super) struct Batch {
    pub(crate) sharing: Sharing,
    is_reset: bool,
    manual_time: Option<u64>,
    /// The names of the keys, end to end.
    names: Vec<u8>,
    keys: Vec<Range<usize>>,
    /// Its block records, its histories of credits, and the keys that billing periods had in state format 1.
    extra_keys: Vec<Range<usize>>,
    extra_places: HashMap<(CounterId, u8), usize>,
    quotas: Vec<QuotaRecord>,
    details: Details,
    runs: Vec<Run>,
    counters: HashMap<CounterId, Named>,
    pub(super) receipt: Option<Receipt>,
}

/// Equal jobs, which travel as one with a count.
struct Run {
    operation: Operation,
    charges: SmallVec<[ChargeRecord; 1]>,
    /// Indices among the jobs of the call.
    jobs: SmallVec<[usize; 2]>,
    takes_more: bool,
}

/// Where a counter is named in the batch.
#[derive(Clone, Copy, PartialEq)]
struct Named {
    key: usize,
    last_run: usize,
}

impl Batch {
    /// An empty batch for jobs like `first`, with room for about `jobs` of them.
    pub(crate) fn new(first: &Job, jobs: usize) -> Self {
        Self {
            sharing: first.sharing,
            is_reset: first.operation == Operation::Reset,
            manual_time: first.manual_time,
            names: Vec::with_capacity(jobs * 64),
            keys: Vec::with_capacity(jobs),
            quotas: Vec::new(),
            extra_keys: Vec::new(),
            extra_places: HashMap::new(),
            details: Details::default(),
            runs: Vec::with_capacity(jobs),
            counters: HashMap::with_capacity(jobs),
            receipt: None,
        }
    }

    /// Whether `job` must run after this batch and every earlier one. Nothing may overtake a reset, or
    /// a job from another time.
    pub(super) fn must_precede(&self, job: &Job) -> bool {
        self.is_reset || job.operation == Operation::Reset || self.manual_time != job.manual_time
    }

    /// Adds the job that has this `index` in its call.
    pub(super) fn add(&mut self, job: &Job, index: usize, prefix: &str) {
        // A part with details is unlike any other.
        let takes_more = job.parts.iter().all(|part| matches!(part.detail, Detail::None));
        if takes_more && let Some(run) = self.equal_run(job) {
            self.runs[run].jobs.push(index);
            return;
        }
        let mut charges = SmallVec::new();
        for (position, part) in job.parts.iter().enumerate() {
            charges.push(self.record(job.operation, part, position, prefix));
        }
        self.runs.push(Run { operation: job.operation, charges, jobs: smallvec![index], takes_more });
    }

    /// A run of jobs equal to `job`, which it can join without overtaking anything on its counters.
    fn equal_run(&self, job: &Job) -> Option<usize> {
        let last_run = self.counters.get(&job.charges().next()?.counter)?.last_run;
        let run = &self.runs[last_run];
        let is_same = |(position, (charge, record)): (usize, (&Charge, &ChargeRecord))| {
            self.counters.get(&charge.counter) == Some(&Named { key: record.key, last_run })
                && charge.cost == record.cost
                && self.tenant(charge).map(|tenant| (tenant.counter, tenant.weight)) == record.tenant
                && QuotaRecord::new(charge, position, record.tenant.is_some()) == self.quotas[record.quota]
        };
        let equal = run.operation == job.operation
            && run.takes_more
            && run.charges.len() == job.parts.len()
            && job.charges().zip(&run.charges).enumerate().all(is_same);
        equal.then_some(last_run)
    }

    fn record(&mut self, operation: Operation, part: &Part, position: usize, prefix: &str) -> ChargeRecord {
        let charge = &part.charge;
        let series = charge.limit.series();
        let once_key = charge.once.as_deref().map(|id| self.once_key(id, charge, operation, prefix));
        let key = self.name(charge.counter, |names| series.write_redis_key(names, prefix, &charge.key));
        let tenant = self.tenant(charge);
        let wanted = QuotaRecord::new(charge, position, tenant.is_some());
        let quota = self.quotas.iter().position(|quota| *quota == wanted).unwrap_or_else(|| {
            self.quotas.push(wanted);
            self.quotas.len() - 1
        });
        let tag = match (tenant, part.statements()) {
            (Some(tenant), _) => {
                let its_key = self.name(tenant.counter, |names| {
                    series.write_tenant_key(names, prefix, &charge.key, &tenant.key)
                });
                self.details.of_tenant(tenant, its_key, part.statements())
            }
            (_, Some(statements)) => self.details.of_slots(&statements.own),
            _ if wanted.bounds.quota.is_billing_period() => {
                let places = [self.old_key(charge, prefix), self.credits_key(operation, charge, prefix)];
                self.details.of_billing_period(operation, part, places)
            }
            _ => Tag::plain(operation, charge),
        };
        let tenant = tenant.map(|tenant| (tenant.counter, tenant.weight));
        let block_record = self.block_record(operation, charge, prefix);
        ChargeRecord { key, once_key, block_record, quota, tag, tenant, cost: charge.cost }
    }

    fn once_key(&mut self, id: &OnceId, charge: &Charge, operation: Operation, prefix: &str) -> usize {
        let Charge { limit, key, .. } = charge;
        let name = identity::redis_key_beside(prefix, key, &id.name(limit, operation.is_refund()));
        self.name(id.counter(limit, key, operation.is_refund()), |names| names.extend(name.bytes()))
    }

    /// Gives the index of a counter's key, which the next run touches. If it is new, `write` appends its name.
    fn name(&mut self, counter: CounterId, write: impl FnOnce(&mut Vec<u8>)) -> usize {
        let named = self.counters.entry(counter).or_insert_with(|| {
            let start = self.names.len();
            write(&mut self.names);
            self.keys.push(start..self.names.len());
            Named { key: self.keys.len() - 1, last_run: 0 }
        });
        named.last_run = self.runs.len();
        named.key
    }

    /// A Cluster slot that is being moved refuses a script with a key that is missing, so for that moment only the pool holds.
    fn tenant<'a>(&self, charge: &'a Charge) -> Option<&'a Tenant> {
        charge.tenant.as_deref().filter(|_| self.sharing == Sharing::Any)
    }

    /// Names the key that a billing period had in state format 1, and gives its place from 1, or 0 for none.
    fn old_key(&mut self, charge: &Charge, prefix: &str) -> usize {
        // It is left out while its Cluster slot is being moved, as a tenant is. The next charge catches up.
        let Some((tag, number)) = charge.quota().old_tag().filter(|_| self.sharing == Sharing::Any) else {
            return 0;
        };
        self.extra_key((charge.counter, number), |names| {
            charge.limit.series().write_old_redis_key(names, prefix, &charge.key, tag)
        })
    }

    /// Does the same for its history of credits, which a plan without credits seldom needs.
    fn credits_key(&mut self, operation: Operation, charge: &Charge, prefix: &str) -> usize {
        let is_needed = match operation {
            Operation::Charge | Operation::Force | Operation::Refund { .. } => charge.quota().has_credits(),
            Operation::Reset | Operation::Restart | Operation::Report(_) | Operation::Restore => true,
            Operation::Deny
            | Operation::Peek
            | Operation::Block
            | Operation::Unblock
            | Operation::Restate => false,
        };
        if !is_needed {
            return 0;
        }
        self.extra_key((charge.counter, CREDITS), |names| {
            charge.limit.series().write_record_key(names, prefix, &charge.key, "credits")
        })
    }

    /// Names the record of the key's block, and gives its place among the extra keys, from 0.
    fn block_record(&mut self, operation: Operation, charge: &Charge, prefix: &str) -> Option<usize> {
        if !operation.uses_block_record(charge) || self.sharing != Sharing::Any {
            return None;
        }
        let series = charge.limit.series();
        let id = (series.id_by_name(&charge.key), BLOCK_RECORD);
        Some(self.extra_key(id, |names| series.write_record_key(names, prefix, &charge.key, "block")) - 1)
    }

    fn extra_key(&mut self, id: (CounterId, u8), write: impl FnOnce(&mut Vec<u8>)) -> usize {
        *self.extra_places.entry(id).or_insert_with(|| {
            let start = self.names.len();
            write(&mut self.names);
            self.extra_keys.push(start..self.names.len());
            self.extra_keys.len()
        })
    }

    fn key_count(&self) -> usize {
        self.keys.len() + self.extra_keys.len() + usize::from(self.receipt.is_some())
    }

    /// Whether its jobs could be sent with fewer keys. A job never goes without its receipt or its id.
    pub(super) fn can_split(&self) -> bool {
        self.sharing == Sharing::Any && self.key_count() > 1
    }

    pub(super) fn runs_script(&self) -> bool {
        !self.is_reset
    }

    /// The indices of the jobs in the batch.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| run.jobs.iter().copied())
    }

    /// Takes the batch's own jobs out of those of its call. From then on, its indices are among these.
    pub(super) fn take_jobs(&mut self, jobs: &mut [Queued]) -> Vec<Queued> {
        let mut own = Vec::new();
        for index in self.runs.iter_mut().flat_map(|run| &mut run.jobs) {
            own.push(jobs[*index].take());
            *index = own.len() - 1;
        }
        own
    }

    /// Whether its requests differ only in their keys, under one sliding window. `uniform.lua` decides those.
    fn is_uniform(&self) -> bool {
        let ([quota], [first, ..]) = (&self.quotas[..], &self.runs[..]) else { return false };
        let cost = first.charges.first().map_or(0, |charge| charge.cost);
        let is_plain = |(index, run): (usize, &Run)| {
            let is_own_key = matches!(&run.charges[..], [only] if only.key == index && only.cost == cost);
            is_own_key && run.operation == Operation::Charge && run.jobs.len() == 1
        };
        // With one key for each run there is no receipt, which the script would have to check before it writes.
        quota.bounds.quota.algorithm() == Algorithm::SlidingWindow
            && cost > 0
            && self.key_count() == self.runs.len()
            && self.runs.iter().enumerate().all(is_plain)
    }

    /// With the script's body, the command also caches the script on the server that it reaches.
    pub(crate) fn command(&self, clock: &Clock, with_body: bool) -> Cmd {
        let keys = self.keys.iter().chain(&self.extra_keys).map(|key| &self.names[key.clone()]);
        if self.is_reset {
            // A plain DEL also works when memory is full, and on a key that the script cannot read.
            let mut command = redis::cmd("DEL");
            command.arg(Vec::from_iter(keys));
            return command;
        }
        let header = Header {
            manual_time: self.manual_time,
            counters: self.keys.len(),
            charges: self.runs.len(),
            receipt_number: self.receipt.as_ref().map_or(0, |receipt| receipt.number),
            is_uniform: self.is_uniform(),
        };
        let mut argument = Argument::new(clock, header, &self.quotas, &self.details);
        for run in &self.runs {
            argument.add_request(run.operation, &run.charges, run.jobs.len());
        }
        let mut command =
            script::command(with_body, self.key_count(), self.names.len() + argument.bytes().len());
        for key in keys {
            command.arg(key);
        }
        if let Some(receipt) = &self.receipt {
            command.arg(&receipt.name);
        }
        command.arg(argument.bytes());
        command
    }

    /// Answers the batch's jobs from Redis's `reply`, and tells `on_answer` first. Gives `None` if the reply is not the
    /// script's.
    pub(super) fn deliver(
        &self,
        reply: &Value,
        jobs: &mut [Queued],
        on_answer: impl Fn(Operation, &[Part], &Answer),
    ) -> Option<()> {
        if self.is_reset {
            for index in self.jobs() {
                on_answer(Operation::Reset, &jobs[index].job.parts, &Answer::default());
                jobs[index].reply(Ok(Answer::default()));
            }
            return Some(());
        }
        let mut rows = Rows::new(reply)?;
        let mut answers = Vec::new();
        for run in &self.runs {
            answers.clear();
            answers.resize_with(run.jobs.len(), Answer::default);
            let result = self.read_answers(run, &mut rows, &mut answers)?;
            let result = result.map_err(|refusal| self.error(refusal, run, jobs, rows.problem));
            if let (Ok(()), Some(&index), Some(answer)) = (&result, run.jobs.last(), answers.last()) {
                on_answer(run.operation, &jobs[index].job.parts, answer);
            }
            for (&index, answer) in run.jobs.iter().zip(answers.drain(..)) {
                jobs[index].reply(result.clone().map(|()| answer).map_err(Failure::NotRun));
            }
        }
        Some(())
    }

    pub(super) fn answer_time(&self, clock: &Clock, round_trip: Duration) -> AnswerTime {
        // Under a manual clock Redis decided at the batch's time, whatever the clock says by now.
        if let Some(time) = self.manual_time {
            return AnswerTime { earliest: time, latest: time };
        }
        let latest = clock.steady_ms();
        AnswerTime { earliest: latest.saturating_sub(round_trip.as_micros().div_ceil(1000) as u64), latest }
    }

    /// Fills in one answer for each job of `run`. The script reports a run's last charge first.
    fn read_answers(
        &self,
        run: &Run,
        rows: &mut Rows<'_>,
        answers: &mut [Answer],
    ) -> Option<Result<(), Refusal>> {
        for charge in run.charges.iter().rev() {
            let asked = Asked {
                operation: run.operation,
                bounds: &self.quotas[charge.quota].bounds,
                cost: charge.cost,
                weight: charge.tenant.map(|(_, weight)| weight),
            };
            if let Err(refusal) = rows.read(asked, answers)? {
                return Some(Err(refusal));
            }
        }
        Some(Ok(()))
    }

    fn error(&self, refusal: Refusal, run: &Run, jobs: &[Queued], problem: &[u8]) -> StoreError {
        let first = run.jobs.first().and_then(|&index| jobs[index].job.charges().next());
        if let (Refusal::OtherUnits, Some(Charge { limit, key, cost, once: Some(id), .. })) = (refusal, first)
        {
            return id.has_other_units(limit, key, *cost);
        }
        let name =
            |charge: &ChargeRecord| String::from_utf8_lossy(&self.names[self.keys[charge.key].clone()]);
        let keys = run.charges.iter().map(name).collect::<Vec<_>>().join(" or ");
        bad_key(&keys, &String::from_utf8_lossy(problem))
    }
}
