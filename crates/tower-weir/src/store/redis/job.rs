//! A request on its way to Redis.

use tokio::{sync::oneshot, time::Instant};

use super::{failure::Failure, settings::Settings};
use crate::store::{Answer, Charges, Operation};

#[derive(Clone)]
pub(super) struct Request {
    pub(super) operation: Operation,
    pub(super) charges: Charges,
    pub(super) deadline: Instant,
    /// A manual clock's time when the request was made, so that tests do not race the queue.
    pub(super) manual_time: Option<u64>,
    pub(super) slot: u16,
    pub(super) passage: Passage,
}

/// How a request travels. The last two are for a Cluster slot that is being moved.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(super) enum Passage {
    Shared,
    /// In a script with no other key.
    Alone,
    /// Alone, and after `ASKING`.
    Asking,
}

impl Request {
    pub(super) fn new(
        operation: Operation,
        charges: Charges,
        deadline: Instant,
        settings: &Settings,
    ) -> Self {
        let manual_time = settings.clock.manual_ms();
        Self { operation, charges, deadline, manual_time, slot: 0, passage: Passage::Shared }
    }

    /// Whether this corrects an earlier charge, and so matters even if nobody waits for it.
    pub(super) fn is_correction(&self) -> bool {
        matches!(self.operation, Operation::Force | Operation::Refund { .. })
    }
}

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) reply: Reply,
}

/// Where a request's result goes, until it has gone there.
pub(super) struct Reply {
    pub(super) deadline: Instant,
    sender: Option<oneshot::Sender<Result<Answer, Failure>>>,
}

impl Job {
    pub(super) fn new(request: Request) -> (Self, oneshot::Receiver<Result<Answer, Failure>>) {
        let (sender, receiver) = oneshot::channel();
        let reply = Reply { deadline: request.deadline, sender: Some(sender) };
        (Self { request, reply }, receiver)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        !self.request.is_correction() && self.reply.sender.as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}

impl Reply {
    pub(super) fn send(&mut self, result: Result<Answer, Failure>) {
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(result);
        }
    }

    pub(super) fn is_sent(&self) -> bool {
        self.sender.is_none()
    }
}
