//! Carries out the state machine's actions, and tells it what comes of them.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, MaybeDone, maybe_done},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use redis::{Pipeline, RedisResult, Value};
use tokio::time::{Instant, Sleep, sleep_until};

use super::{
    probe,
    queue::Turns,
    shared::Shared,
    state::{Action, State},
};
use crate::{
    model::StoreError,
    store::redis::{
        connect::{
            Connection, Connector,
            facts::{self, Info},
        },
        failure::store_error,
    },
};

/// So few callers are served before Redis has idled for long.
const FEW_JOBS: usize = 4;

struct Task {
    state: State,
    shared: Arc<Shared>,
    connector: Arc<Connector>,
    connection: Option<Connection>,
    /// Whether replies are waiting for their turn.
    has_yielded: bool,
    /// Whether the last connection broke or was given up, so that the next one may lead to another server.
    has_disconnected: bool,
    attempts: FuturesUnordered<BoxFuture<'static, Result<Connection, StoreError>>>,
    /// Oldest first. `FuturesOrdered` would wake this task after each push, for which tokio rouses
    /// another thread.
    calls: VecDeque<MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>>,
}

/// A new driver, which replaces any earlier one as soon as this is called.
pub(crate) fn run(shared: Arc<Shared>, connector: Arc<Connector>) -> impl Future<Output = ()> {
    let state = State::new(shared.clone(), Instant::now());
    let attempts = FuturesUnordered::new();
    let calls = VecDeque::new();
    let task = Task {
        state,
        shared: shared.clone(),
        connector,
        connection: None,
        has_yielded: false,
        has_disconnected: true,
        attempts,
        calls,
    };
    let task: Arc<Turns> = Arc::new(Mutex::new(task.run().boxed().fuse()));
    shared.queue.lock().task = Arc::downgrade(&task);
    poll_fn(move |cx| task.lock().poll_unpin(cx))
}

impl Task {
    async fn run(mut self) {
        self.shared.options.driver_has_started();
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            match poll_fn(|cx| self.poll_action(cx, timer.as_mut())).await {
                Action::Connect => self.connect(),
                Action::CheckConnection => {
                    if let Some(connection) = &mut self.connection
                        && connection.is_closed().await
                    {
                        self.state.found_closed();
                    }
                }
                Action::Send(commands) => self.send(commands),
                Action::GiveBack => {
                    if let Some(connection) = self.connection.take() {
                        connection.give_back();
                    }
                }
                Action::Disconnect => {
                    self.calls.clear();
                    self.connection = None;
                    self.has_disconnected = true;
                    // After a failover behind one name, the other connection would go on polling the old primary.
                    *self.shared.side_connection.lock() = None;
                }
                Action::EvictIdle => self.connector.evict_idle(),
                Action::Stop => return,
            }
        }
    }

    fn poll_action(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Action> {
        loop {
            {
                let mut queue = self.shared.queue.lock();
                queue.turns += 1;
                if !queue.driver.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
                    queue.driver = Some(cx.waker().clone());
                }
            }
            // Replies come first, so that no job expires while its answer is at hand.
            if self.has_yielded {
                if let Some(action) = self.state.between_replies(Instant::now()) {
                    return Poll::Ready(action);
                }
                self.has_yielded = false;
            }
            if self.poll_calls(cx) {
                self.has_yielded = true;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            self.poll_attempts(cx);
            if let Some(action) = self.state.next_action(Instant::now()) {
                return Poll::Ready(action);
            }
            let Some(wake_at) = self.state.wake_at() else { return Poll::Pending };
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            std::task::ready!(timer.as_mut().poll(cx));
        }
    }

    /// Hands out the replies that have come. Says whether it has stopped before the last, so that the callers who have theirs can
    /// give Redis more work before the next are served.
    fn poll_calls(&mut self, cx: &mut Context<'_>) -> bool {
        for call in &mut self.calls {
            let _ = Pin::new(call).poll(cx);
        }
        while let Some(replies) = self.calls.front_mut().and_then(|call| Pin::new(call).take_output()) {
            let is_large = self.state.calls.front().is_some_and(|call| call.jobs.len() > FEW_JOBS);
            self.calls.pop_front();
            if replies.is_err() {
                self.calls.clear();
            }
            let replies = replies.map_err(|error| store_error(&self.shared.name, &error));
            self.state.replied(replies, Instant::now());
            if is_large && matches!(self.calls.front(), Some(MaybeDone::Done(_))) {
                return true;
            }
        }
        false
    }

    fn poll_attempts(&mut self, cx: &mut Context<'_>) {
        while !self.attempts.is_empty()
            && let Poll::Ready(Some(result)) = self.attempts.poll_next_unpin(cx)
        {
            match result {
                Ok(connection) => self.adopt(connection),
                Err(error) => self.state.connect_failed(&error, Instant::now()),
            }
        }
    }

    /// A proxy can accept a connection and then close it, so no job goes on one before Redis has answered there.
    fn connect(&mut self) {
        if self.connector.is_exhausted() {
            self.state.pool_is_exhausted();
        }
        let shared = self.shared.clone();
        let connector = self.connector.clone();
        let has_disconnected = self.has_disconnected;
        self.attempts.push(Box::pin(async move {
            let is_first = *shared.info.lock() == Info::Unasked;
            let mut connection = facts::connect(&connector, &shared.info, &shared.options).await?;
            if shared.breaker.is_open() {
                let key = shared.probe_key.lock().clone();
                probe::write(&mut connection.client, key, &shared.name, &shared.options).await?;
            }
            if !shared.options.markers.is_empty() && has_disconnected {
                probe::check_for_loss(&mut connection.client, &shared).await?;
            } else if !is_first && !connection.is_borrowed() && !shared.breaker.is_open() {
                probe::read(&mut connection.client, &shared).await?;
            }
            Ok(connection)
        }));
    }

    fn adopt(&mut self, connection: Connection) {
        self.attempts.clear();
        self.has_disconnected = false;
        self.state.connected(connection.is_borrowed(), Instant::now());
        self.connection = Some(connection);
    }

    fn send(&mut self, commands: Pipeline) {
        let Some(connection) = &self.connection else { return };
        let mut client = connection.client.clone();
        let call = async move { client.send_packed_commands(&commands, 0, commands.len()).await };
        self.calls.push_back(maybe_done(Box::pin(call)));
    }
}
