//! Brings the frozen counts back to Redis after it has lost data. Restoring a count twice changes nothing.

use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

use super::sender::{PAGE, Sender};
use crate::{
    limiter::tasks,
    model::{CounterId, StoreErrorKind},
    store::{Operation, Part, redis::Caller},
};

impl Sender {
    /// Queues a counter's restoration, if it has one, so that Redis runs it before the next operation on the counter.
    #[inline]
    pub(super) fn restore_ahead_of(&self, counter: CounterId, deadline: Instant) {
        let local_state = &self.local_state;
        if local_state.frozen.len() > 0
            && let Some(part) = local_state.frozen.take(counter, local_state.clock.steady_ms())
        {
            let restoring = self.restore(part, deadline);
            tasks::start(async { _ = restoring.await }, || self.store.runtime());
        }
    }

    /// Restores one page of the counts, and returns whether any has arrived.
    pub(super) async fn restore_page(&self) -> bool {
        let deadline = self.store.deadline();
        let page = self.local_state.frozen.take_page(PAGE, self.local_state.clock.steady_ms());
        // Each is queued at once, so that no request on its counter can overtake it.
        let restoring = page.into_iter().map(|part| tasks::poll_once(self.restore(part, deadline)));
        join_all(restoring).await.contains(&true)
    }

    fn restore(&self, part: Part, deadline: Instant) -> BoxFuture<'static, bool> {
        let in_flight = InFlight { sender: self.clone(), counter: part.charge.counter };
        Box::pin(async move {
            let InFlight { sender: Sender { store, local_state }, counter } = &in_flight;
            let parts = || [part.clone()].into();
            let result =
                store.run_following_cluster(Operation::Restore, parts, deadline, Caller::Background).await;
            // Trying again would not help with a key that is not Weir's.
            let is_done =
                result.map_or_else(|failure| failure.into_error().kind() == StoreErrorKind::BadKey, |_| true);
            if is_done {
                local_state.frozen.remove(*counter);
            }
            is_done
        })
    }
}

/// Lets a count be sent again, unless it has been removed by the time that this is dropped.
struct InFlight {
    sender: Sender,
    counter: CounterId,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.sender.local_state.frozen.put_back(self.counter);
    }
}
