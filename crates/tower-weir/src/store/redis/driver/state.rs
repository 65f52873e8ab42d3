//! The driver's policy: when to connect, to send, to fail a job, and to declare an outage.
//!
//! It does no I/O and reads no clock. Tell it what has happened, call [`State::next_action`] until that
//! gives nothing, and call it again by [`State::wake_at`].
//!
//! All calls go down one pipelined connection. Redis runs them one at a time anyway, and this way a refund
//! is never overtaken by the request after it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::{
    call::Call,
    job::{Queued, Stall},
    pacing::Pacing,
    shared::Shared,
    silence::Silence,
};
use crate::{
    model::{StoreError, StoreErrorKind},
    observe::metrics,
    store::redis::failure::{Failure, driver_ended, timed_out},
};

/// During an outage, the next attempt to connect comes this long after one has failed.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// When an attempt hangs for this long, another starts beside it, as its packets may be going nowhere.
const OVERLAP_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without a call, the connection is checked before it is trusted with one.
const IDLE: Duration = Duration::from_millis(5);
const MAX_CALLS: usize = 256;
/// These are about 60 ms of work for Redis. More wait here, where they can still expire unsent.
const MAX_IN_FLIGHT: usize = 10_000;

pub(super) enum Action {
    /// Start an attempt to connect, beside any that are under way.
    Connect,
    /// Find out whether the server has hung up, and if so call [`State::found_closed`].
    CheckConnection,
    Send(Pipeline),
    /// Return the connection to the pool that lent it.
    GiveBack,
    /// Drop the connection and the calls on it.
    Disconnect,
    /// Drop a pool's idle connections.
    EvictIdle,
    /// Nothing is left to do, and no more jobs will come.
    Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Absent,
    /// Our own connection, which is kept until it fails.
    Open,
    /// A connection that takes the jobs that are waiting now, and then goes back to its pool.
    Borrowed,
    /// A borrowed connection that has had its jobs.
    Returning,
    /// A connection that takes no more calls, and is dropped when those on it have their replies.
    Closing,
}

pub(super) struct State {
    shared: Arc<Shared>,
    generation: u64,
    link: Link,
    last_used: Instant,
    /// Whether the idle connection has been checked for the jobs that are about to be sent.
    is_checked: bool,
    attempts: usize,
    next_attempt: Instant,
    /// The attempt under way waits for the application to free a connection, and not for Redis.
    waits_for_pool: bool,
    /// Oldest first, which is the order of the replies.
    pub(super) calls: VecDeque<Call>,
    jobs_in_flight: usize,
    script_is_missing: bool,
    must_evict_idle: bool,
    pacing: Pacing,
    silence: Silence,
    /// Whether there was work at the last turn, so that the driver was due to wake for its next check of the clock.
    was_busy: bool,
}

impl State {
    pub(super) fn new(shared: Arc<Shared>, now: Instant) -> Self {
        let generation = {
            let mut queue = shared.queue.lock();
            queue.generation += 1;
            queue.generation
        };
        Self {
            silence: Silence::new(shared.options.timeout, now),
            shared,
            generation,
            link: Link::Absent,
            last_used: now,
            is_checked: false,
            attempts: 0,
            next_attempt: now,
            waits_for_pool: false,
            calls: VecDeque::new(),
            jobs_in_flight: 0,
            script_is_missing: false,
            must_evict_idle: false,
            pacing: Pacing::default(),
            was_busy: false,
        }
    }

    /// The attempt that was just started has to wait until the application frees a connection.
    pub(super) fn pool_is_exhausted(&mut self) {
        // With an earlier attempt under way, that may be what holds the last connection.
        self.waits_for_pool = self.attempts == 1;
    }

    /// An attempt has succeeded, and the others have been dropped. During an outage it has also written.
    pub(super) fn connected(&mut self, is_borrowed: bool, now: Instant) {
        self.note_reply(now);
        self.link = if is_borrowed { Link::Borrowed } else { Link::Open };
        (self.attempts, self.waits_for_pool) = (0, false);
        (self.next_attempt, self.last_used) = (now, now);
        self.pacing = Pacing::default();
        if self.shared.breaker.is_open() {
            self.shared.breaker.close();
        }
    }

    pub(super) fn connect_failed(&mut self, error: &StoreError, now: Instant) {
        // An attempt's own timer cannot tell a stall from silence, so a timeout is left to ours.
        if error.kind() != StoreErrorKind::Timeout {
            self.note_reply(now);
            self.count_failure(error);
            self.fail_queue(error);
        }
        self.attempts -= 1;
        self.waits_for_pool = false;
        self.next_attempt = if self.shared.breaker.is_open() { now + RETRY_INTERVAL } else { now };
    }

    pub(super) fn found_closed(&mut self) {
        self.is_checked = false;
        self.link = Link::Closing;
    }

    /// The oldest call has its replies, or the connection has broken.
    pub(super) fn replied(&mut self, replies: Result<Vec<Value>, StoreError>, now: Instant) {
        self.note_reply(now);
        self.last_used = now;
        let replies = match replies {
            Ok(replies) => replies,
            Err(error) => {
                // Every call on the connection fails with it, and that is one failure.
                self.count_failure(&error);
                return self.abandon_calls(&error);
            }
        };
        let Some(call) = self.calls.pop_front() else { return };
        self.pacing.record(now - call.sent, self.jobs_in_flight + self.shared.queue.lock().len());
        self.jobs_in_flight -= call.jobs.len();
        metrics::redis_call(call.jobs.len(), now - call.sent);

        self.shared.queue.lock().is_quiet = call.jobs.len() == 1 && self.calls.is_empty();
        let delivered = call.deliver(replies, &self.shared.name, &self.shared.options, now);
        self.script_is_missing |= delivered.script_is_missing;
        if delivered.hides_shards && !self.shared.options.is_sharded() {
            tracing::info!(
                server = self.shared.name,
                "this endpoint has shards behind it; each key gets its own script"
            );
            self.shared.options.set_sharded();
        }
        if !delivered.again.is_empty() {
            self.shared.queue.lock().put_back(delivered.again, now);
        }
        match delivered.error {
            Some(error) => self.count_failure(&error),
            None => self.shared.breaker.success(),
        }
    }

    pub(super) fn next_action(&mut self, now: Instant) -> Option<Action> {
        self.check_clock(now);
        self.expire(now);
        let action = self.choose_action(now);
        self.was_busy = !self.calls.is_empty() || self.attempts > 0 || !self.shared.queue.lock().is_empty();
        action
    }

    /// The next call, while some replies are at hand and have yet to be told. So no job in flight expires here.
    pub(super) fn between_replies(&mut self, now: Instant) -> Option<Action> {
        self.excuse_stall(now);
        self.expire_queued(now);
        self.send(now)
    }

    /// When there will be something to do, even if nothing happens.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let queue = self.shared.queue.lock();
        let check = self.was_busy.then(|| self.silence.next_check());
        let batch =
            queue.waiting_since().filter(|_| self.can_send()).map(|since| since + self.pacing.max_wait());
        let attempt = self.needs_connection(queue.is_empty()).then_some(self.next_attempt);
        let deadlines = self.calls.iter().map(Call::first_deadline);
        [check, batch, attempt, queue.first_deadline()].into_iter().chain(deadlines).flatten().min()
    }

    fn choose_action(&mut self, now: Instant) -> Option<Action> {
        if std::mem::take(&mut self.must_evict_idle) {
            return Some(Action::EvictIdle);
        }
        if let Some(action) = self.send(now) {
            return Some(action);
        }
        if self.link == Link::Borrowed {
            self.link = Link::Returning;
        }
        if self.calls.is_empty() && matches!(self.link, Link::Returning | Link::Closing) {
            let link = std::mem::replace(&mut self.link, Link::Absent);
            return Some(if link == Link::Returning { Action::GiveBack } else { Action::Disconnect });
        }
        let queue = self.shared.queue.lock();
        if queue.closed && queue.is_empty() && self.calls.is_empty() {
            return Some(Action::Stop);
        }
        if self.needs_connection(queue.is_empty()) && now >= self.next_attempt {
            self.attempts += 1;
            self.next_attempt = now + OVERLAP_INTERVAL;
            return Some(Action::Connect);
        }
        None
    }

    fn needs_connection(&self, queue_is_empty: bool) -> bool {
        self.link == Link::Absent
            && !self.waits_for_pool
            && (!queue_is_empty || self.shared.breaker.is_open())
    }

    fn can_send(&self) -> bool {
        // Jobs that came back for want of the script wait for the calls behind them, to keep their order.
        let awaits_replies = self.script_is_missing && !self.calls.is_empty();
        matches!(self.link, Link::Open | Link::Borrowed)
            && !awaits_replies
            && self.calls.len() < MAX_CALLS
            && self.jobs_in_flight < MAX_IN_FLIGHT
            // What is sent to a silent server can never be sent again, so it is better kept here.
            && self.silence.deadlines() == 0
    }

    fn send(&mut self, now: Instant) -> Option<Action> {
        while self.can_send() {
            let mut queue = self.shared.queue.lock();
            // A borrowed connection does not stay for more.
            queue.min_batch =
                if self.link == Link::Open { self.pacing.min_batch(self.jobs_in_flight) } else { 0 };
            if !queue.has_batch() && now < queue.waiting_since()? + self.pacing.max_wait() {
                return None;
            }
            if self.calls.is_empty() && now >= self.last_used + IDLE && !self.is_checked {
                self.is_checked = true;
                return Some(Action::CheckConnection);
            }
            self.is_checked = false;
            self.pacing.note_jobs(self.jobs_in_flight + queue.len());
            let max_count = self.pacing.max_batch(queue.len());
            let mut jobs = queue.take_batch(max_count);
            drop(queue);

            // A job can be made before the shards are known, and a proxy would run it on the wrong one without an error.
            if self.shared.options.is_sharded() {
                for queued in jobs.iter_mut().filter(|queued| queued.job.has_several_keys()) {
                    queued.reply(Err(Failure::Split));
                }
            }
            jobs.retain(|queued| !queued.is_abandoned());
            if !jobs.is_empty() {
                self.jobs_in_flight += jobs.len();
                let call = Call::new(jobs, &self.shared.options, now);
                let commands = call.commands(&self.shared.options, &mut self.script_is_missing);
                self.calls.push_back(call);
                return Some(Action::Send(commands));
            }
        }
        None
    }

    /// Attributes the time since the last check either to Redis's silence or to a stall of this process.
    fn check_clock(&mut self, now: Instant) {
        let counted = self.silence.deadlines();
        self.excuse_stall(now);
        let is_pending = !self.calls.is_empty() || (self.attempts > 0 && !self.waits_for_pool);
        if !is_pending {
            self.silence.restart(now);
        } else if self.silence.deadlines() > counted {
            // Each deadline's worth of silence is one failure, however many jobs wait through it.
            let error = timed_out(&self.shared.name);
            self.count_failure(&error);
            if self.shared.breaker.is_open() {
                self.abandon_calls(&error);
            }
        }
    }

    fn note_reply(&mut self, now: Instant) {
        self.excuse_stall(now);
        self.silence.restart(now);
    }

    /// Postpones the deadlines by the time for which we were not running, so that Redis can still decide.
    fn excuse_stall(&mut self, now: Instant) {
        if !self.was_busy {
            // An idle driver does not check the clock. It should have woken when the first job came.
            self.silence.restart(self.shared.queue.lock().waiting_since().unwrap_or(now));
            self.was_busy = true;
        }
        let stall = self.silence.check(now);
        if !stall.is_zero() {
            let stall = Stall { length: stall, latest_deadline: now + self.shared.options.timeout };
            self.shared.queue.lock().postpone(stall);
            for call in &mut self.calls {
                call.postpone(stall);
            }
        }
    }

    fn expire(&mut self, now: Instant) {
        for call in
            self.calls.iter_mut().filter(|call| call.first_deadline().is_some_and(|deadline| deadline <= now))
        {
            call.expire(now, &self.silence.blame(&self.shared.name));
        }
        self.expire_queued(now);
    }

    fn expire_queued(&mut self, now: Instant) {
        let mut queue = self.shared.queue.lock();
        if queue.first_deadline().is_some_and(|deadline| deadline <= now) {
            let expired = queue.take_expired(now);
            drop(queue);
            fail_unsent(expired, &self.silence.blame(&self.shared.name));
        }
    }

    fn count_failure(&mut self, error: &StoreError) {
        self.shared.breaker.failure(error);
        self.must_evict_idle |= error.kind() == StoreErrorKind::ReadOnly;
        // A new connection may lead to a new primary, or log in again.
        let needs_another = matches!(
            error.kind(),
            StoreErrorKind::Connection | StoreErrorKind::ReadOnly | StoreErrorKind::Auth
        );
        if self.link != Link::Absent && (needs_another || self.shared.breaker.is_open()) {
            self.link = Link::Closing;
        }
        if self.shared.breaker.is_open() {
            self.fail_queue(error);
        }
    }

    fn abandon_calls(&mut self, error: &StoreError) {
        for mut call in self.calls.drain(..) {
            call.abandon(error);
            self.link = Link::Closing;
        }
        self.jobs_in_flight = 0;
    }

    fn fail_queue(&self, error: &StoreError) {
        let jobs = self.shared.queue.lock().take_all();
        fail_unsent(jobs, error);
    }
}

fn fail_unsent(jobs: Vec<Queued>, error: &StoreError) {
    for mut queued in jobs {
        queued.reply(Err(Failure::NotRun(error.clone())));
    }
}

/// If the driver ends with its runtime and has no successor, nobody is left to keep the deadlines.
impl Drop for State {
    fn drop(&mut self) {
        if self.shared.queue.lock().generation == self.generation {
            self.fail_queue(&driver_ended());
        }
    }
}
