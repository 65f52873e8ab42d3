//! The script calls that have a receipt and will get no reply. They wait here until they are resolved.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use redis::Value;
use tokio::{sync::Notify, time::Instant};

use super::{batch::Batch, job::Queued};
use crate::{
    model::{Clock, Key, StoreError},
    store::{Listener, redis::failure::Failure},
};

#[derive(Default)]
pub(crate) struct LostCalls {
    /// By the number of the receipt.
    calls: Mutex<BTreeMap<u64, LostCall>>,
    pub(crate) added: Notify,
}

struct LostCall {
    question: Question,
    batch: Batch,
    jobs: Vec<Queued>,
    error: StoreError,
}

/// What it takes to ask Redis whether a call ran.
#[derive(Clone)]
pub(crate) struct Question {
    pub(crate) number: u64,
    pub(crate) receipt: String,
    pub(crate) tag: Key,
    pub(crate) sent: Instant,
    /// How often Redis had been seen to lose data by then.
    pub(crate) losses: u64,
}

/// What Redis says of a call.
pub(crate) enum Finding {
    Ran { rows: Vec<u8> },
    NotRun,
    Unknown,
}

impl LostCalls {
    /// Fails the jobs of a `batch` that may have run. If it has a receipt, those that need to will learn their result.
    pub(super) fn add(&self, mut batch: Batch, jobs: &mut [Queued], sent: Instant, error: &StoreError) {
        batch.jobs().for_each(|index| jobs[index].stop_waiting(error));
        let Some(receipt) = &batch.receipt else { return };
        let question = Question {
            number: receipt.number,
            receipt: receipt.name.clone(),
            tag: receipt.tag.clone(),
            sent,
            losses: receipt.losses,
        };
        let jobs = batch.take_jobs(jobs);
        self.calls.lock().insert(question.number, LostCall { question, batch, jobs, error: error.clone() });
        self.added.notify_one();
    }

    /// One for each call, the oldest first.
    pub(crate) fn questions(&self) -> Vec<Question> {
        self.calls.lock().values().map(|call| call.question.clone()).collect()
    }

    /// Gives a call's jobs their results, and frees its lane.
    pub(crate) fn conclude(&self, number: u64, finding: Finding, listener: &dyn Listener, clock: &Clock) {
        let Some(LostCall { question, batch, mut jobs, error }) = self.calls.lock().remove(&number) else {
            return;
        };
        let failure = match finding {
            Finding::Ran { rows } => {
                let time = batch.answer_time(clock, question.sent.elapsed());
                batch.deliver(&Value::BulkString(rows), &mut jobs, |operation, parts, answer| {
                    listener.on_resolved(operation, parts, answer, time);
                });
                // A job is only left over if the rows cannot be read.
                Failure::MayHaveRun(error)
            }
            Finding::NotRun => Failure::NotRun(error),
            Finding::Unknown => Failure::MayHaveRun(error),
        };
        jobs.iter_mut().for_each(|queued| queued.reply(Err(failure.clone())));
    }
}
