//! One round trip: the jobs that go in one write, and what becomes of each.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use redis::{Pipeline, RedisError, Value};
use tokio::time::Instant;

use super::{
    batch::Batch,
    job::{Job, Queued, Sharing, Stall},
    lost_calls::LostCalls,
};
use crate::{
    model::{Key, StoreError},
    store::redis::{
        failure::{Failure, driver_ended, timed_out, unreadable},
        options::Options,
    },
};

pub(super) struct Call {
    pub(super) sent: Instant,
    pub(super) jobs: Vec<Queued>,
    /// Usually one. On a sharded server there is one for each key.
    pub(super) batches: Vec<Batch>,
    first_deadline: Option<Instant>,
    lost_calls: Arc<LostCalls>,
}

/// What the replies to a call leave for the driver to do.
#[derive(Default)]
pub(super) struct Delivered {
    /// Jobs that did not run, and may succeed if they are sent again.
    pub(super) again: Vec<Queued>,
    pub(super) script_is_missing: bool,
    /// The server refused a script because its keys are on different shards.
    pub(super) hides_shards: bool,
    /// Set if no batch was served. One shard's error is not the server's.
    pub(super) error: Option<StoreError>,
}

impl Call {
    pub(super) fn new(jobs: Vec<Queued>, options: &Options, now: Instant) -> Self {
        let lost_calls = options.lost_calls.clone();
        let mut call =
            Self { sent: now, batches: pack(&jobs, options), jobs, first_deadline: None, lost_calls };
        call.find_first_deadline();
        call
    }

    /// The commands to write. `with_body` sends the script itself with the first that runs it.
    pub(super) fn commands(&self, options: &Options, with_body: &mut bool) -> Pipeline {
        let mut pipeline = Pipeline::with_capacity(self.batches.len());
        for batch in &self.batches {
            if batch.sharing == Sharing::Asking {
                pipeline.cmd("ASKING");
            }
            let with_body = batch.runs_script() && std::mem::take(with_body);
            pipeline.add_command(batch.command(&options.clock, with_body));
        }
        pipeline
    }

    pub(super) fn first_deadline(&self) -> Option<Instant> {
        self.first_deadline
    }

    pub(super) fn postpone(&mut self, stall: Stall) {
        for queued in &mut self.jobs {
            queued.postpone(stall);
        }
        self.find_first_deadline();
    }

    /// Fails the jobs whose deadline has passed. The call stays, to show whether Redis is answering.
    pub(super) fn expire(&mut self, now: Instant, error: &StoreError) {
        for queued in &mut self.jobs {
            if deadline_in_flight(queued).is_some_and(|deadline| deadline <= now) {
                queued.stop_waiting(error);
            }
        }
        self.find_first_deadline();
    }

    /// Fails every job, because no reply will come.
    pub(super) fn abandon(&mut self, error: &StoreError) {
        for batch in self.batches.drain(..) {
            self.lost_calls.add(batch, &mut self.jobs, self.sent, error);
        }
    }

    /// Answers the jobs from Redis's replies, of which there is one for each command.
    pub(super) fn deliver(
        mut self,
        replies: Vec<Value>,
        server: &str,
        options: &Options,
        now: Instant,
    ) -> Delivered {
        let mut delivered = Delivered::default();
        let mut any_served = false;
        let mut replies = replies.into_iter();
        for batch in std::mem::take(&mut self.batches) {
            if batch.sharing == Sharing::Asking {
                replies.next();
            }
            let time = batch.answer_time(&options.clock, now - self.sent);
            let on_answer =
                |operation, parts: &_, answer: &_| options.listener.on_answer(operation, parts, answer, time);
            let (failure, is_cross_slot) = match replies.next() {
                Some(Value::ServerError(error)) if error.code() == "NOSCRIPT" => {
                    delivered.script_is_missing = true;
                    continue;
                }
                Some(Value::ServerError(error)) => {
                    // A slot that is being moved says nothing against its server.
                    any_served |= error.code() == "TRYAGAIN";
                    let is_cross_slot = error.code() == "CROSSSLOT";
                    (Failure::from_reply(server, &RedisError::from(error), batch.can_split()), is_cross_slot)
                }
                Some(reply) if batch.deliver(&reply, &mut self.jobs, on_answer).is_some() => {
                    any_served = true;
                    continue;
                }
                _ => (Failure::MayHaveRun(unreadable(server)), false),
            };
            if let Failure::NotRun(error) | Failure::MayHaveRun(error) = &failure {
                delivered.error = Some(error.clone());
            }
            delivered.hides_shards |= is_cross_slot;
            self.fail(batch, &failure, is_cross_slot && !options.is_sharded());
        }
        if any_served {
            delivered.error = None;
        }
        delivered.again = std::mem::take(&mut self.jobs);
        for queued in delivered.again.iter_mut().filter(|queued| queued.is_unconfirmed) {
            // Its caller has gone on without it, so it is too late to send it again.
            queued.reply(Err(Failure::NotRun(timed_out(server))));
        }
        delivered.again.retain(|queued| !queued.is_answered());
        delivered
    }

    /// If the failure `reveals_shards`, the batch was packed for one server, and packing its jobs again is enough.
    fn fail(&mut self, batch: Batch, failure: &Failure, reveals_shards: bool) {
        if let Failure::MayHaveRun(error) = failure {
            return self.lost_calls.add(batch, &mut self.jobs, self.sent, error);
        }
        for index in batch.jobs() {
            let queued = &mut self.jobs[index];
            match failure {
                Failure::Split if reveals_shards && !queued.job.has_several_keys() => {}
                // Only the other jobs in its script were in its way.
                Failure::Split if queued.job.parts.len() == 1 => queued.job.sharing = Sharing::Alone,
                _ => queued.reply(Err(failure.clone())),
            }
        }
    }

    fn find_first_deadline(&mut self) {
        self.first_deadline = self.jobs.iter().filter_map(deadline_in_flight).min();
    }
}

/// A call is only dropped with its batches when its driver ends.
impl Drop for Call {
    fn drop(&mut self) {
        if !self.batches.is_empty() {
            self.abandon(&driver_ended());
        }
    }
}

/// An adjustment has no deadline once it is sent. No request waits for it, so even a late reply helps.
fn deadline_in_flight(queued: &Queued) -> Option<Instant> {
    let is_waited_for = !queued.is_answered() && !queued.is_unconfirmed && !queued.job.is_adjustment();
    is_waited_for.then_some(queued.job.deadline)
}

/// Sorts `jobs` into as few batches as the server allows.
fn pack(jobs: &[Queued], options: &Options) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::with_capacity(1);
    let mut open_batches = HashMap::new();
    let sharded = options.is_sharded();
    for (index, Queued { job, .. }) in jobs.iter().enumerate() {
        if batches.last().is_some_and(|last| last.must_precede(job)) {
            open_batches.clear();
        }
        let batch = match jobs {
            [_] => 0,
            _ => *open_batches.entry(batch_label(job, sharded)).or_insert(batches.len()),
        };
        if batch == batches.len() {
            let expected_jobs = if batches.is_empty() && !sharded { jobs.len() } else { 1 };
            batches.push(Batch::new(job, expected_jobs));
        }
        let batch = &mut batches[batch];
        batch.add(job, index, &options.prefix);
        if job.needs_receipt && batch.receipt.is_none() {
            let tag = job
                .charges()
                .next()
                .filter(|_| sharded)
                .map_or_else(Key::global, |charge| charge.key.clone());
            batch.receipt = Some(options.lanes.receipt(&options.prefix, tag, options.listener.losses()));
        }
    }
    batches
}

/// Jobs with equal labels can share a script.
fn batch_label(job: &Job, sharded: bool) -> impl std::hash::Hash + Eq {
    let first = job.charges().next();
    let key = first.filter(|_| sharded).map(|charge| &charge.key);
    let counter = first.filter(|_| job.sharing != Sharing::Any).map(|charge| charge.counter);
    (job.sharing, key, counter)
}
