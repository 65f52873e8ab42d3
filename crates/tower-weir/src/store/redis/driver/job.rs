//! An operation on its way to Redis.

use std::sync::{Arc, OnceLock};

use tokio::{sync::oneshot, time::Instant};

use crate::{
    model::{Charge, Clock, StoreError},
    store::{
        Answer, Operation, Parts,
        redis::failure::{Failure, confirmation},
    },
};

/// Who waits for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A request, which takes a place in the queue.
    Request,
    /// Work in the background, which has bounds of its own. It never takes a request's place.
    Background,
}

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) operation: Operation,
    pub(crate) parts: Parts,
    pub(crate) deadline: Instant,
    pub(crate) caller: Caller,
    /// A manual clock's time when the job was made, so that tests do not race the queue.
    pub(super) manual_time: Option<u64>,
    pub(crate) sharing: Sharing,
    /// Whether it changes a billing period, so that it must be known whether it ran.
    pub(super) needs_receipt: bool,
}

/// Which other jobs may go in the same script. The last two are for a Cluster slot that is being moved.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(crate) enum Sharing {
    Any,
    /// Only those on the same counter.
    Alone,
    /// The same, and the script follows an `ASKING` command.
    Asking,
}

impl Job {
    #[inline(always)]
    pub(crate) fn new(
        operation: Operation,
        parts: Parts,
        deadline: Instant,
        caller: Caller,
        clock: &Clock,
    ) -> Self {
        let changes_usage =
            matches!(operation, Operation::Charge | Operation::Force | Operation::Refund { .. });
        // A charge with an id is its own receipt, as it is safe to send again.
        let is_billed =
            |charge: &Charge| charge.quota().is_billing_period() && charge.cost > 0 && charge.once.is_none();
        let needs_receipt = changes_usage && parts.iter().any(|part| is_billed(&part.charge));
        Self {
            operation,
            parts,
            deadline,
            caller,
            manual_time: clock.manual_ms(),
            sharing: Sharing::Any,
            needs_receipt,
        }
    }

    /// Whether this corrects an earlier charge, and so matters even if nobody waits for it.
    pub(super) fn is_adjustment(&self) -> bool {
        matches!(self.operation, Operation::Force | Operation::Refund { .. })
    }

    pub(crate) fn charges(&self) -> impl Iterator<Item = &Charge> {
        self.parts.iter().map(|part| &part.charge)
    }

    /// Whether the charges can be on different shards.
    pub(super) fn has_several_keys(&self) -> bool {
        let mut keys = self.charges().map(|charge| &charge.key);
        keys.next().is_some_and(|first| keys.any(|key| key != first))
    }
}

/// A time for which this process stood still.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub(super) length: std::time::Duration,
    /// The deadline of a job that was made after the stall. None is postponed beyond it.
    pub(super) latest_deadline: Instant,
}

pub(super) type Reply = oneshot::Receiver<Result<Answer, Failure>>;

/// A job in the driver's hands, with the way back to its caller.
pub(crate) struct Queued {
    pub(crate) job: Job,
    /// `None` once the caller has its result.
    sender: Option<oneshot::Sender<Result<Answer, Failure>>>,
    /// Where an answer goes that comes after the caller was told that the job is overdue.
    late_answer: Option<Arc<OnceLock<Answer>>>,
    /// Whether the caller has stopped waiting, so that the result goes to its confirmation.
    pub(super) is_unconfirmed: bool,
    postponed: bool,
    /// Orders the jobs that have equal deadlines. The queue sets it.
    pub(super) serial: u64,
}

impl Queued {
    #[inline(always)]
    pub(crate) fn new(job: Job) -> (Self, Reply) {
        let (sender, reply) = oneshot::channel();
        (
            Self {
                job,
                sender: Some(sender),
                late_answer: None,
                is_unconfirmed: false,
                postponed: false,
                serial: 0,
            },
            reply,
        )
    }

    /// Gives the caller its result, unless it already has one.
    pub(crate) fn reply(&mut self, result: Result<Answer, Failure>) {
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(result);
        } else if let (Some(late_answer), Ok(answer)) = (self.late_answer.take(), result) {
            let _ = late_answer.set(answer);
        }
    }

    /// Tells the caller that the job was sent and has no answer. A job with a receipt still gets its result later.
    pub(super) fn stop_waiting(&mut self, error: &StoreError) {
        if self.is_answered() {
            return;
        }
        if !self.job.needs_receipt {
            let late_answer = Arc::new(OnceLock::new());
            self.reply(Err(Failure::Overdue(error.clone(), late_answer.clone())));
            self.late_answer = Some(late_answer);
        } else if !self.is_unconfirmed {
            let (sender, result) = oneshot::channel();
            self.reply(Err(Failure::Unconfirmed(error.clone(), confirmation(result))));
            self.sender = Some(sender);
            self.is_unconfirmed = true;
        }
    }

    /// Moves the way back to the caller into a copy of the job.
    pub(super) fn take(&mut self) -> Self {
        Self {
            job: self.job.clone(),
            sender: self.sender.take(),
            late_answer: self.late_answer.take(),
            ..*self
        }
    }

    pub(super) fn is_answered(&self) -> bool {
        self.sender.is_none()
    }

    /// Whether there is no reason left to send the job.
    pub(super) fn is_abandoned(&self) -> bool {
        match &self.sender {
            Some(sender) => sender.is_closed() && !self.job.is_adjustment(),
            None => true,
        }
    }

    /// Extends the deadline by the time for which this process stood still, as the job would otherwise time out
    /// on a healthy Redis. It does so only once, or a process that is always short of CPU would never end a request.
    pub(super) fn postpone(&mut self, stall: Stall) {
        if !self.postponed && self.job.deadline < stall.latest_deadline {
            self.job.deadline = stall.latest_deadline.min(self.job.deadline + stall.length);
            self.postponed = true;
        }
    }
}
