//! One round trip to Redis, and the deadlines of the requests in it.

use std::{pin::pin, time::Duration};

use parking_lot::Mutex;
use redis::{RedisError, Value, aio::MultiplexedConnection};
use tokio::time::{Instant, sleep_until};

use super::{
    batch::{self, Batch},
    connection::{Link, Source},
    failure::{Failure, expired, store_error, unreadable},
    job::{Job, Passage, Reply},
    settings::Settings,
};
use crate::{
    error::{StoreError, StoreErrorKind},
    observe,
};

/// One server, as its calls see it.
pub(super) struct Server {
    pub(super) source: Source,
    pub(super) settings: std::sync::Arc<Settings>,
    pub(super) last_reply: Mutex<Instant>,
}

impl Server {
    /// Tells an outage from overload, when a deadline that was `due` has passed and Redis has owed
    /// us something `since` then. It is overload if Redis answered lately, if it has had little
    /// time, or if this process was too stalled to notice its own deadline.
    pub(super) fn expiry(&self, since: Instant, due: Instant) -> StoreError {
        let half = self.settings.timeout / 2;
        let silence = since.max(*self.last_reply.lock()).elapsed();
        let stalled = due.elapsed() > half.max(Duration::from_millis(50));
        expired(&self.source.name, silence >= half && !stalled)
    }
}

/// Sends `jobs` and answers each of them. The error says that the server is in trouble.
pub(super) async fn call(server: &Server, link: &mut Link, jobs: Vec<Job>) -> Result<(), StoreError> {
    let sent = Instant::now();
    let (batches, mut replies) = batch::pack(jobs, &server.settings.prefix);
    let mut exchange = pin!(exchange(server, &mut link.connection, &batches));
    // The call outlasts its requests if need be, so that it shows whether Redis is answering.
    let mut end = sent + server.settings.timeout;
    let results = loop {
        let unanswered = replies.iter().filter(|reply| !reply.is_sent());
        let due = unanswered.map(|reply| reply.deadline).fold(end, Instant::min);
        tokio::select! {
            biased;
            results = &mut exchange => break results,
            () = overdue(due) => {
                let (error, now) = (server.expiry(sent, due), Instant::now());
                for reply in replies.iter_mut().filter(|reply| reply.deadline <= now || end <= now) {
                    reply.send(Err(error.clone().into()));
                }
                if end <= now {
                    if error.kind() != StoreErrorKind::Overloaded {
                        return Err(error);
                    }
                    // Redis is working through a backlog. Only late replies tell that from an outage.
                    end = now + server.settings.timeout / 2;
                }
            }
        }
    };
    observe::redis_call(replies.len(), sent.elapsed());
    deliver(server, &batches, results, &mut replies)
}

/// Waits until `due`, and then lets a reply that has already arrived be read first.
async fn overdue(due: Instant) {
    sleep_until(due).await;
    tokio::task::yield_now().await;
}

/// Sends the batches in one write. Only those that get NOSCRIPT, and so did not run, go again.
async fn exchange(
    server: &Server,
    connection: &mut MultiplexedConnection,
    batches: &[Batch],
) -> Vec<Result<Value, Failure>> {
    let name = &server.source.name;
    let mut results: Vec<Option<Result<Value, Failure>>> = batches.iter().map(|_| None).collect();
    for round in 0..=batches.len() {
        let unanswered: Vec<usize> = (0..batches.len()).filter(|&i| results[i].is_none()).collect();
        let Some(&first) = unanswered.first() else { break };
        let mut pipeline = redis::Pipeline::with_capacity(unanswered.len());
        for &i in &unanswered {
            if batches[i].passage == Passage::Asking {
                pipeline.cmd("ASKING");
            }
            pipeline.add_command(batches[i].command(&server.settings, round > 0 && i == first));
        }
        let mut values = match connection.send_packed_commands(&pipeline, 0, pipeline.len()).await {
            Ok(values) => values.into_iter(),
            Err(error) => {
                let failure = Failure::from(store_error(name, &error));
                return results
                    .into_iter()
                    .map(|result| result.unwrap_or_else(|| Err(failure.clone())))
                    .collect();
            }
        };
        *server.last_reply.lock() = Instant::now();
        for i in unanswered {
            results[i] = match values.nth((batches[i].passage == Passage::Asking).into()) {
                Some(Value::ServerError(error)) if error.code() == "NOSCRIPT" => None,
                Some(Value::ServerError(error)) => {
                    Some(Err(Failure::of(name, &RedisError::from(error), batches[i].key_count())))
                }
                value => value.map(Ok),
            };
        }
    }
    results.into_iter().map(|result| result.unwrap_or_else(|| Err(unreadable(name).into()))).collect()
}

fn deliver(
    server: &Server,
    batches: &[Batch],
    results: Vec<Result<Value, Failure>>,
    replies: &mut [Reply],
) -> Result<(), StoreError> {
    let (mut trouble, mut any_served) = (None, false);
    for (batch, result) in batches.iter().zip(results) {
        match result.and_then(|value| Ok(batch.deliver(&value, &server.source.name, replies)?)) {
            Ok(()) => any_served = true,
            Err(failure) => {
                batch.fail(&failure, replies);
                if let Failure::Error(error) = failure {
                    trouble = Some(error);
                }
            }
        }
    }
    // One slot's error is not the server's.
    trouble.filter(|_| !any_served).map_or(Ok(()), Err)
}
