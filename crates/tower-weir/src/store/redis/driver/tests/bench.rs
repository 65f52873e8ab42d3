//! A state machine, a clock that is moved by hand, and the replies that Redis would give.

use std::{sync::Arc, time::Duration};

use redis::Value;
use smallvec::smallvec;
use tokio::time::Instant;

use crate::{
    Charge, Clock, Key, Limit, Quota, StoreError, StoreErrorKind,
    store::{
        Answer, Operation, Part,
        redis::{
            Caller, Failure, Options,
            background::Host,
            driver::{
                call::Call,
                job::{Job, Queued, Reply},
                shared::Shared,
                state::{Action, State},
            },
        },
    },
};

pub(super) const TIMEOUT: Duration = ms(250);

pub(super) const fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

pub(super) struct Bench {
    pub(super) state: State,
    pub(super) shared: Arc<Shared>,
    pub(super) now: Instant,
    limit: Limit,
    jobs: u64,
}

struct Deaf;

impl crate::store::Listener for Deaf {
    fn on_answer(&self, _: Operation, _: &[Part], _: &Answer, _: crate::store::AnswerTime) {}

    fn on_resolved(&self, _: Operation, _: &[Part], _: &Answer, _: crate::store::AnswerTime) {}

    fn on_loss(&self, _: &crate::store::Loss<'_>, _: &str) {}

    fn losses(&self) -> u64 {
        0
    }
}

impl Bench {
    pub(super) fn new() -> Self {
        let options = Options::new("rl", TIMEOUT, 1000, Clock::default(), Arc::new(Deaf));
        let shared = Arc::new(Shared::new("test".to_owned(), Arc::new(options)));
        let now = Instant::now();
        let limit = Limit::new("test", Quota::per_day(1));
        Self { state: State::new(shared.clone(), now), shared, now, limit, jobs: 0 }
    }

    /// Submits a job on a key of its own. The keys are `id:0`, `id:1` and so on.
    pub(super) fn submit(&mut self, operation: Operation) -> Result<Reply, StoreError> {
        self.jobs += 1;
        self.submit_on(&Key::id(self.jobs - 1), operation)
    }

    pub(super) fn submit_on(&self, key: &Key, operation: Operation) -> Result<Reply, StoreError> {
        self.submit_part(Charge::new(&self.limit, key).into(), operation)
    }

    pub(super) fn submit_part(&self, part: Part, operation: Operation) -> Result<Reply, StoreError> {
        let job =
            Job::new(operation, smallvec![part], self.now + TIMEOUT, Caller::Request, &Clock::default());
        let (queued, reply) = Queued::new(job);
        self.shared.submit(queued, Host::Unknown, || self.now).map(|()| reply)
    }

    pub(super) fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.state.next_action(self.now)).collect()
    }
}

/// The replies that admit every job of `call`.
pub(super) fn admissions(call: &Call) -> Vec<Value> {
    let row = [1.0, 0.0, 0.0, 0.0, 0.0].map(f64::to_le_bytes).concat();
    let reply = |jobs: usize| Value::BulkString(row.repeat(jobs));
    call.batches.iter().map(|batch| reply(batch.jobs().count())).collect()
}

/// The replies that refuse every command of `call` with this error.
pub(super) fn refusals(call: &Call, error: &str) -> Vec<Value> {
    let reply = redis::parse_redis_value(format!("-{error}\r\n").as_bytes()).unwrap();
    vec![reply; call.batches.len()]
}

pub(super) fn broken() -> StoreError {
    StoreError::new(StoreErrorKind::Connection, "the connection broke")
}

/// A job's result, in a form that can be compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Seen {
    Waiting,
    Admitted,
    NotRun(StoreErrorKind),
    MayHaveRun(StoreErrorKind),
}

pub(super) fn seen(reply: &mut Reply) -> Seen {
    match reply.try_recv() {
        Err(_) => Seen::Waiting,
        Ok(Ok(Answer { admitted: true, .. })) => Seen::Admitted,
        Ok(Err(Failure::NotRun(error))) => Seen::NotRun(error.kind()),
        Ok(Err(Failure::MayHaveRun(error) | Failure::Overdue(error, _))) => Seen::MayHaveRun(error.kind()),
        Ok(other) => panic!("{other:?}"),
    }
}
