//! The task behind a node: it connects, sends batches, and probes during an outage.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use smallvec::smallvec;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    breaker::Breaker,
    call::{Server, call},
    connection::{ATTEMPT_INTERVAL, Link, Source, check_eviction},
    failure::abandoned,
    job::{Job, Request},
    pace::Pace,
    queue::Queue,
    settings::Settings,
};
use crate::{
    charge::Charge,
    error::{StoreError, StoreErrorKind},
    key::Key,
    limit::Limit,
    quota::Quota,
    store::Operation,
};

const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// After this long without a call, the connection is checked before it is trusted with one.
const IDLE: Duration = Duration::from_millis(5);
const MAX_CALLS: usize = 64;
/// Each call takes a connection from the application's pool.
const MAX_LENT_CALLS: usize = 4;

pub(super) struct Shared {
    pub(super) server: Server,
    pub(super) queue: Mutex<Queue>,
    pub(super) wake: Notify,
    pub(super) breaker: Breaker,
    pub(super) probe: Mutex<Key>,
}

impl Shared {
    pub(super) fn new(source: Source, settings: Arc<Settings>) -> Self {
        Self {
            breaker: Breaker::new(source.name.clone()),
            server: Server { source, settings, last_reply: Mutex::new(Instant::now()) },
            queue: Mutex::default(),
            wake: Notify::new(),
            probe: Mutex::new(Key::global()),
        }
    }

    /// Checks a connection out. During an outage it must also take a write, as a replica or a full
    /// Redis still answers reads.
    async fn connect(&self) -> Result<Link, StoreError> {
        let mut link = self.server.source.check_out().await?;
        if self.breaker.is_open() {
            let settings = &self.server.settings;
            let charge =
                Charge::of(Limit::new("weir-probe", Quota::per_second(u32::MAX)), self.probe.lock().clone());
            let request = Request::new(
                Operation::Charge,
                smallvec![charge],
                Instant::now() + settings.timeout,
                settings,
            );
            call(&self.server, &mut link, vec![Job::new(request).0]).await?;
        }
        Ok(link)
    }
}

struct Finished {
    requests: usize,
    /// Which connection the call used.
    generation: u64,
    sent: Instant,
    result: Result<(), StoreError>,
}

/// All calls go down one pipelined connection. Redis runs them one at a time anyway, and this way
/// a refund is never overtaken by the request after it.
struct Driver<'a> {
    shared: &'a Shared,
    link: Option<Link>,
    generation: u64,
    attempts: FuturesUnordered<BoxFuture<'a, Result<Link, StoreError>>>,
    next_attempt: Instant,
    calls: Vec<BoxFuture<'a, Finished>>,
    in_flight: usize,
    pace: Pace,
    /// When Redis began to owe us a connection or a reply, or last stopped to.
    since: Instant,
}

pub(super) async fn drive(shared: Arc<Shared>) {
    let now = Instant::now();
    let mut driver = Driver {
        shared: &shared,
        link: None,
        generation: 0,
        attempts: FuturesUnordered::new(),
        next_attempt: now,
        calls: Vec::new(),
        in_flight: 0,
        pace: Pace::default(),
        since: now,
    };
    while driver.step().await {}
}

impl Driver<'_> {
    /// Starts what is due, and handles one event. Returns `false` when the node is gone and done.
    async fn step(&mut self) -> bool {
        self.drop_closed_link().await;
        self.expire();
        self.dispatch();

        let (deadline, ready, closed) = {
            let queue = self.shared.queue.lock();
            (queue.first_deadline(), queue.is_ready(), queue.closed)
        };
        if closed && deadline.is_none() && self.calls.is_empty() {
            return false;
        }
        let needs_link = self.link.is_none() && (ready && self.has_room() || self.shared.breaker.is_open());
        if needs_link {
            self.attempt();
        }
        let alarm = deadline.into_iter().chain(needs_link.then_some(self.next_attempt)).min();
        tokio::select! {
            biased;
            finished = next_finished(&mut self.calls) => self.finish(finished),
            Some(result) = self.attempts.next() => self.connected(result),
            () = self.shared.wake.notified() => {}
            () = async { sleep_until(alarm.unwrap_or(self.since)).await }, if alarm.is_some() => {}
        }
        true
    }

    async fn drop_closed_link(&mut self) {
        if self.calls.is_empty()
            && let Some(link) = &mut self.link
            && self.since.elapsed() >= IDLE
            && link.is_closed().await
        {
            self.link = None;
        }
    }

    /// Fails the requests whose deadline has passed in the queue. They are never sent.
    fn expire(&mut self) {
        let now = Instant::now();
        let Some(due) = self.shared.queue.lock().first_deadline().filter(|due| *due <= now) else { return };
        let owed = !self.calls.is_empty() || !self.attempts.is_empty();
        let error = self.shared.server.expiry(if owed { self.since } else { now }, due);
        self.fail_queued(&error, |job| job.request.deadline <= now);
        // A silent call counts for itself when it ends.
        if self.calls.is_empty() {
            self.failure(&error);
        }
    }

    fn dispatch(&mut self) {
        let (shared, lent) = (self.shared, self.shared.server.source.is_lent());
        loop {
            let mut queue = shared.queue.lock();
            queue.enough = self.company();
            if !queue.is_ready() || !self.has_room() {
                return;
            }
            let link = if lent { self.link.take() } else { self.link.as_ref().map(Link::share) };
            let Some(mut link) = link else { return };
            let mut jobs = queue.take_batch();
            drop(queue);

            jobs.retain(|job| !job.is_abandoned());
            if jobs.is_empty() {
                link.give_back();
                continue;
            }
            let (requests, generation, sent) = (jobs.len(), self.generation, Instant::now());
            if self.calls.is_empty() {
                self.since = sent;
            }
            self.in_flight += requests;
            self.calls.push(Box::pin(async move {
                let result = call(&shared.server, &mut link, jobs).await;
                if result.is_ok() {
                    link.give_back();
                }
                Finished { requests, generation, sent, result }
            }));
        }
    }

    /// How many requests make a partial batch worth sending.
    fn company(&self) -> usize {
        match self.in_flight {
            // Calls on different connections can overtake each other, so only full ones overlap.
            1.. if self.shared.server.source.is_lent() => usize::MAX,
            in_flight => self.pace.company(in_flight),
        }
    }

    fn has_room(&self) -> bool {
        self.calls.len() < if self.shared.server.source.is_lent() { MAX_LENT_CALLS } else { MAX_CALLS }
    }

    fn finish(&mut self, finished: Finished) {
        self.in_flight -= finished.requests;
        if self.calls.is_empty() && self.attempts.is_empty() {
            self.since = Instant::now();
        }
        match finished.result {
            Ok(()) => {
                self.pace.record(finished.sent.elapsed());
                self.shared.breaker.success();
            }
            // What befell an earlier connection says nothing about this one.
            Err(_) if finished.generation != self.generation => {}
            Err(error) => {
                // A new connection may lead to a new primary, or log in again.
                if matches!(
                    error.kind(),
                    StoreErrorKind::Connection | StoreErrorKind::ReadOnly | StoreErrorKind::Auth
                ) {
                    self.link = None;
                    // The other calls on a shared connection fail with it, and that is one failure.
                    self.generation += u64::from(!self.shared.server.source.is_lent());
                }
                self.failure(&error);
            }
        }
    }

    fn attempt(&mut self) {
        let now = Instant::now();
        if now >= self.next_attempt {
            if self.attempts.is_empty() && self.calls.is_empty() {
                self.since = now;
            }
            self.attempts.push(Box::pin(self.shared.connect()));
            self.next_attempt = now + ATTEMPT_INTERVAL;
        }
    }

    fn connected(&mut self, result: Result<Link, StoreError>) {
        let (shared, now) = (self.shared, Instant::now());
        match result {
            Ok(link) => {
                let Server { source, settings, .. } = &shared.server;
                if self.generation == 0 {
                    tokio::spawn(check_eviction(link.share(), source.name.clone(), settings.clone()));
                }
                if shared.breaker.is_open() {
                    shared.breaker.close();
                }
                self.attempts.clear();
                self.generation = if source.is_lent() { 1 } else { self.generation + 1 };
                (self.next_attempt, self.pace) = (now, Pace::default());
                if source.is_lent() && !shared.queue.lock().is_ready() {
                    return link.give_back();
                }
                self.link = Some(link);
            }
            Err(error) => {
                self.fail_queued(&error, |_| true);
                self.failure(&error);
                self.next_attempt = if shared.breaker.is_open() { now + PROBE_INTERVAL } else { now };
            }
        }
    }

    fn failure(&mut self, error: &StoreError) {
        if error.kind() == StoreErrorKind::ReadOnly {
            self.shared.server.source.evict_idle();
        }
        self.shared.breaker.failure(error);
        if self.shared.breaker.is_open() {
            self.link = None;
            self.fail_queued(error, |_| true);
        }
    }

    fn fail_queued(&self, error: &StoreError, which: impl Fn(&Job) -> bool) {
        let jobs = self.shared.queue.lock().take_while(|job, _| which(job));
        for mut job in jobs {
            job.reply.send(Err(error.clone().into()));
        }
    }
}

/// `FuturesUnordered` would wake its own task after each push, for which tokio rouses another thread.
async fn next_finished(calls: &mut Vec<BoxFuture<'_, Finished>>) -> Finished {
    poll_fn(|cx| {
        for place in 0..calls.len() {
            if let Poll::Ready(finished) = calls[place].as_mut().poll(cx) {
                drop(calls.remove(place));
                return Poll::Ready(finished);
            }
        }
        Poll::Pending
    })
    .await
}

/// If the task dies with its runtime, nobody is left to keep the deadlines.
impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.fail_queued(&abandoned(), |_| true);
    }
}
