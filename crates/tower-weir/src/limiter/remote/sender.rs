//! Brings the backlog's adjustments to Redis.
//!
//! An adjustment that certainly did not run goes back to the backlog, and is tried again for as long as its units count.
//! One that was sent has no deadline, so even a late reply confirms it. If no reply can come, it may have run. It is then never
//! sent again, because running it twice would be worse than losing it.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use tokio::{sync::oneshot, time::Instant};

use super::{
    adjustment::Adjustment,
    backlog::{Id, Outgoing},
    local_state::LocalState,
};
use crate::{
    algorithm::Reading,
    limiter::tasks,
    model::{Charge, CounterId, StoreError, StoreErrorKind},
    store::{
        Detail, Operation, Part,
        redis::{Caller, Failure, RedisStore},
    },
};

/// Only one page is on its way at a time. So however long the outage was, catching up delays a request by the few
/// milliseconds that Redis takes for one page.
pub(super) const PAGE: usize = 512;

#[derive(Clone)]
pub(super) struct Sender {
    pub(super) store: Arc<RedisStore>,
    pub(super) local_state: Arc<LocalState>,
}

/// The result of an adjustment's first try. Later tries go on whether or not anybody waits.
pub(crate) struct FirstTry(oneshot::Receiver<Result<Reading, StoreError>>);

impl FirstTry {
    pub(crate) async fn wait(self, timeout: Duration) -> Result<Reading, StoreError> {
        let (kind, problem) = match tokio::time::timeout(timeout, self.0).await {
            Ok(Ok(result)) => return result,
            Ok(Err(_)) => (StoreErrorKind::Overloaded, "the settlement could not be queued"),
            Err(_) => (StoreErrorKind::Timeout, "Redis did not confirm the settlement in time"),
        };
        Err(StoreError::new(kind, problem))
    }
}

impl Sender {
    /// Forces or refunds a charge. It is in the queue for Redis when this returns, unless it must wait for earlier usage.
    pub(super) fn submit(&self, operation: Operation, charge: &Charge) -> FirstTry {
        let deadline = self.store.deadline();
        self.send_ahead_of(charge, deadline);

        let now = self.local_state.clock.wall_ms();
        let (waiter, result) = oneshot::channel();
        let mut adjustment = Adjustment::new(operation, charge, now);
        adjustment.waiter = Some(waiter);
        match self.local_state.with_backlog(|backlog| backlog.submit(charge.counter, adjustment, now)) {
            Ok(outgoing) => self.start(outgoing, deadline),
            Err(full) => self.local_state.report_full(full),
        }
        FirstTry(result)
    }

    /// Queues a long window's waiting adjustments, so that Redis runs them before the next operation on the counter.
    /// Without this, a key that was spent during an outage would be admitted again until its page was sent.
    #[inline]
    pub(super) fn send_ahead_of(&self, charge: &Charge, deadline: Instant) {
        if self.local_state.has_waiting_adjustments() && charge.quota().is_long_window() {
            self.send_waiting(charge.counter, deadline);
        }
    }

    /// Sends one page of the backlog, and returns whether any of it has left the backlog.
    pub(super) async fn send_page(&self) -> bool {
        if !self.local_state.has_waiting_adjustments() {
            return false;
        }
        let deadline = self.store.deadline();
        let now = self.local_state.clock.wall_ms();
        let page = self.local_state.with_backlog(|backlog| backlog.take_page(PAGE, now));

        // Each is queued at once, so that no request on its counter can overtake it.
        let sending =
            join_all(page.into_iter().map(|outgoing| tasks::poll_once(self.send(outgoing, deadline))));
        // Dropping an adjustment in flight would leave its result unknown. So the page is a task, which goes on if a
        // flush gives up.
        tokio::spawn(sending).await.is_ok_and(|have_left| have_left.contains(&true))
    }

    fn send_waiting(&self, counter: CounterId, deadline: Instant) {
        let now = self.local_state.clock.wall_ms();
        self.start(self.local_state.with_backlog(|backlog| backlog.take(counter, now)), deadline);
    }

    fn start(&self, adjustments: impl IntoIterator<Item = Outgoing>, deadline: Instant) {
        for outgoing in adjustments {
            let sending = self.send(outgoing, deadline);
            tasks::start(async { _ = sending.await }, || self.store.runtime());
        }
    }

    /// The first poll puts the adjustment in the queue for Redis. The future returns whether it has left the backlog.
    fn send(&self, outgoing: Outgoing, deadline: Instant) -> BoxFuture<'static, bool> {
        let in_flight = InFlight { sender: self.clone(), id: outgoing.id, is_concluded: false };
        Box::pin(in_flight.run(outgoing, deadline))
    }
}

/// Reports the adjustment as lost if it is dropped before its call has ended.
struct InFlight {
    sender: Sender,
    id: Id,
    is_concluded: bool,
}

impl InFlight {
    async fn run(mut self, outgoing: Outgoing, deadline: Instant) -> bool {
        let Outgoing { id, operation, charge, is_first_try, has_expired } = outgoing;
        let Sender { store, local_state } = &self.sender;
        if has_expired {
            local_state.drop_expired(id);
            self.is_concluded = true;
            return true;
        }

        let part = Part { charge, detail: Detail::Adjustment { serial: id.1 } };
        let result = store
            .run_following_cluster(operation, || [part.clone()].into(), deadline, Caller::Background)
            .await;
        self.is_concluded = true;
        // `LocalState::on_answer` has already taken an adjustment that ran out of the backlog.
        let has_left = result.map_or_else(|failure| self.on_failure(failure, is_first_try), |_| true);
        // A refund may have been held behind this adjustment.
        if has_left && local_state.has_waiting_adjustments() {
            self.sender.send_waiting(id.0, store.deadline());
        }
        has_left
    }

    /// Returns whether the adjustment is given up.
    fn on_failure(&self, failure: Failure, is_first_try: bool) -> bool {
        let local_state = &self.sender.local_state;
        let may_have_run = failure.may_have_run();
        let error = failure.into_error();
        // Only the first failure is counted, as the later tries are Weir's and not the application's.
        if is_first_try {
            local_state.problems.store_error(&error);
        }
        if may_have_run {
            let cause = format_args!("it may have run, so it is not sent again: {error}");
            local_state.give_up_in_flight(self.id, Some(&error), cause);
        } else if error.kind() == StoreErrorKind::BadKey {
            local_state.give_up_in_flight(self.id, Some(&error), &error);
        } else {
            let without_room = local_state.with_backlog(|backlog| backlog.put_back(self.id, &error));
            without_room.into_iter().for_each(|full| local_state.report_full(full));
            return false;
        }
        true
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if !self.is_concluded {
            let cause = "its runtime ended; call `Limiter::flush` before the process exits";
            self.sender.local_state.give_up_in_flight(self.id, None, cause);
        }
    }
}
