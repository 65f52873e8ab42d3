//! Brings the backlog's adjustments to Redis.
//!
//! An adjustment that certainly did not run goes back to the backlog, and is tried again for as long as its units count.
//! One that was sent has no deadline, so even a late reply confirms it. If no reply can come, a billing
//! period's receipt shows whether it ran, and one with an id is sent again. Any other is given up, because running it
//! twice would be worse than losing it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use tokio::{sync::oneshot, time::Instant};

use super::{
    adjustment::Adjustment,
    backlog::{Id, Outgoing},
    give_up::UNKNOWN_RESULT,
    local_state::LocalState,
};
use crate::{
    algorithm::Reading,
    limiter::tasks,
    model::{Charge, CounterId, StoreError, StoreErrorKind},
    store::{
        Detail, Operation, Part,
        redis::{Caller, Confirmation, Failure, RedisStore, Resolution},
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

/// A task that waits for a call to be resolved must not keep the limiter alive, as that logs its backlog when it ends.
pub(super) struct WeakSender(Weak<RedisStore>, Weak<LocalState>);

impl WeakSender {
    pub(super) fn upgrade(&self) -> Option<Sender> {
        Some(Sender { store: self.0.upgrade()?, local_state: self.1.upgrade()? })
    }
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

    /// Queues a counter's restoration and its usage from an outage, so that Redis runs them before the next operation on
    /// it. Without this, a key that is spent would be admitted again until its page was sent.
    #[inline]
    pub(super) fn send_ahead_of(&self, charge: &Charge, deadline: Instant) {
        self.restore_ahead_of(charge.counter, deadline);
        if self.local_state.has_waiting_adjustments() && charge.quota().catches_up() {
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

    pub(super) fn downgrade(&self) -> WeakSender {
        WeakSender(Arc::downgrade(&self.store), Arc::downgrade(&self.local_state))
    }

    /// Takes back an adjustment that is to be sent again.
    pub(super) fn put_back(&self, id: Id, error: &StoreError) {
        let without_room = self.local_state.with_backlog(|backlog| backlog.put_back(id, error));
        without_room.into_iter().for_each(|full| self.local_state.report_full(full));
    }

    /// Concludes an adjustment once its call is resolved. If that stays unknown, the customer gets the benefit.
    fn follow_adjustment(&self, id: Id, is_refund: bool, confirmation: Confirmation, error: StoreError) {
        self.local_state.with_backlog(|backlog| backlog.mark_unconfirmed(id, &error));
        let sender = self.downgrade();
        let conclude = async move {
            let resolution = confirmation.await;
            let Some(sender) = sender.upgrade() else { return };
            match resolution {
                // The listener has taken it out of the backlog.
                Resolution::Ran(_) => {}
                Resolution::NotRun => sender.put_back(id, &error),
                Resolution::Unknown if is_refund => {
                    sender.local_state.report_doubt(id);
                    sender.put_back(id, &error);
                }
                Resolution::Unknown => sender.local_state.give_up_in_flight(id, true, None, UNKNOWN_RESULT),
            }
        };
        tasks::start(conclude, || self.store.runtime());
    }

    pub(super) fn send_waiting(&self, counter: CounterId, deadline: Instant) {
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
        let Outgoing { id, operation, mut charge, is_first_try, has_expired } = outgoing;
        let Sender { store, local_state } = &self.sender;
        if has_expired {
            local_state.drop_expired(id);
            self.is_concluded = true;
            return true;
        }

        if let Some(made) = charge.made.as_deref().filter(|_| !is_first_try) {
            charge.limit = local_state.newest_limit(&charge.limit, &charge.key, *made);
        }
        self.sender.restore_ahead_of(charge.counter, deadline);
        let part = Part { charge, detail: Detail::Adjustment { serial: id.1 } };
        let result = store
            .run_following_cluster(operation, || [part.clone()].into(), deadline, Caller::Background)
            .await;
        self.is_concluded = true;
        // `LocalState::on_answer` has already taken an adjustment that ran out of the backlog.
        let has_left = result
            .map_or_else(|failure| self.on_failure(failure, operation, &part.charge, is_first_try), |_| true);
        // A refund may have been held behind this adjustment.
        if has_left && local_state.has_waiting_adjustments() {
            self.sender.send_waiting(id.0, store.deadline());
        }
        has_left
    }

    /// Returns whether the adjustment is given up.
    fn on_failure(
        &self,
        failure: Failure,
        operation: Operation,
        charge: &Charge,
        is_first_try: bool,
    ) -> bool {
        let local_state = &self.sender.local_state;
        let confirmation = failure.confirmation().cloned();
        let is_in_doubt = failure.may_have_run() && charge.once.is_none();
        let error = failure.into_error();
        // Only the first failure is counted, as the later tries are Weir's and not the application's.
        if is_first_try {
            local_state.problems.store_error(&error);
        }
        if let Some(confirmation) = confirmation {
            self.sender.follow_adjustment(self.id, operation.is_refund(), confirmation, error);
            return false;
        }
        match error.kind() {
            _ if is_in_doubt => local_state.give_up_in_flight(self.id, true, Some(&error), UNKNOWN_RESULT),
            StoreErrorKind::BadKey => {
                let cause = "its key in Redis is not Weir's; reset or delete that";
                local_state.give_up_in_flight(self.id, false, Some(&error), cause);
            }
            // Redis has its id already, with other units. It is refused, so nothing is lost.
            StoreErrorKind::Invalid => {
                if !is_first_try {
                    local_state.problems.store_error(&error);
                }
                if let Some(mut refused) = local_state.with_backlog(|backlog| backlog.finish(self.id)) {
                    refused.postpone(Some(&error));
                }
            }
            _ => {
                self.sender.put_back(self.id, &error);
                return false;
            }
        }
        true
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if !self.is_concluded {
            let cause = "its runtime ended; call `Limiter::flush` before the process exits";
            self.sender.local_state.give_up_in_flight(self.id, true, None, cause);
        }
    }
}
