//! Corrects a charge in Redis after the fact.
//!
//! A settlement that certainly did not run joins the backlog if it is for a long window, and is otherwise tried again
//! until its window has ended. One that may have run is never sent again, because running it twice would be worse than losing it.

use std::{borrow::Cow, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{
    outbox::{self, Outbox, Priority, Ticket},
    remote::Remote,
};
use crate::{
    algorithm::Reading,
    model::{Algorithm, Charge, Now, StoreError, StoreErrorKind},
    store::{Operation, redis::Caller},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Whoever waits for a first try waits this much longer than its deadline. By then a try that has failed has left its units
/// to the backlog, where a later refund and the log at exit can find them.
pub(crate) const GRACE: Duration = Duration::from_millis(10);

/// How far a settlement has come when it is handed over.
pub(crate) enum Settling {
    /// The store already holds the right amount.
    Unneeded,
    Done(Reading),
    Sent(FirstTry),
}

/// The result of a settlement's first try. Later tries go on whether or not anybody waits.
pub(crate) struct FirstTry(oneshot::Receiver<Result<Reading, StoreError>>);

impl FirstTry {
    pub(crate) async fn wait(self, deadline: Duration) -> Result<Reading, StoreError> {
        match tokio::time::timeout(deadline + GRACE, self.0).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => {
                Err(StoreError::new(StoreErrorKind::Overloaded, "the settlement could not be queued"))
            }
            Err(_) => {
                Err(StoreError::new(StoreErrorKind::Timeout, "Redis did not confirm the settlement in time"))
            }
        }
    }
}

/// A refund or a forced charge. `charge` has the difference as its cost.
struct Settlement {
    remote: Arc<Remote>,
    operation: Operation,
    charge: Charge,
    made_at: Now,
    /// Why the settlement is lost if it is dropped now. It is `None` once Redis has run it.
    loss: Option<Cow<'static, str>>,
}

/// Queues a settlement, without waiting for it.
pub(crate) fn send(
    remote: &Arc<Remote>,
    outbox: &Arc<Outbox>,
    operation: Operation,
    charge: Charge,
) -> Settling {
    let (first_try, result) = oneshot::channel();
    let loss = Some("too many are waiting for Redis".into());
    let mut settlement =
        Settlement { remote: remote.clone(), operation, charge, made_at: remote.clock.now(), loss };
    if let Some(ticket) = outbox.admit(Priority::Required) {
        outbox::start(settlement.deliver(ticket, first_try), || remote.store.runtime());
    } else if settlement.leave_to_backlog() {
        settlement.loss = None;
    }
    Settling::Sent(FirstTry(result))
}

impl Settlement {
    async fn deliver(mut self, mut ticket: Ticket, first_try: oneshot::Sender<Result<Reading, StoreError>>) {
        let window_ends = self.window_ends();
        let mut first_try = Some(first_try);
        self.loss = Some("its runtime ended; call `Limiter::flush` before the process exits".into());
        self.loss = loop {
            let result = self.remote.run(self.operation, &self.charge, Caller::Background).await;
            let may_have_run = result.as_ref().is_err_and(|failure| failure.may_have_run());
            let result = match result {
                Ok(answer) => Ok(answer.first()),
                // Only the first failure is counted, as the tries after it are ours and not the application's.
                Err(failure) if first_try.is_some() => Err(self.remote.report(failure)),
                Err(failure) => Err(failure.into_error()),
            };
            if let Some(first_try) = first_try.take() {
                let _ = first_try.send(result.clone());
            }
            let Err(error) = result else { break None };
            if may_have_run {
                if self.operation == Operation::Force && self.charge.quota().is_long_window() {
                    self.remote.local_state().count_unsent(&self.charge, self.charge.cost as i64);
                }
                break Some(format!("it may have run, so it is not sent again: {error}").into());
            }
            if error.kind() == StoreErrorKind::BadKey {
                break Some(error.to_string().into());
            }
            if self.leave_to_backlog() {
                break None;
            }
            ticket.back_off(RETRY_INTERVAL).await;
            if self.remote.clock.steady_ms() >= window_ends {
                break Some(format!("its window ended first: {error}").into());
            }
        };
        // The loss is counted before the ticket tells a flush that the work is done.
        drop(self);
    }

    /// Moves a long window's settlement to the backlog. Returns false for any other quota, which the backlog does not
    /// take.
    fn leave_to_backlog(&self) -> bool {
        let is_long = self.charge.quota().is_long_window();
        if is_long {
            self.remote.local_state().add_pending(self.operation, &self.charge, self.made_at.wall);
            self.remote.recovery.keep_running();
        }
        is_long
    }

    /// After this time, on the steady clock, the units that it corrects no longer count.
    fn window_ends(&self) -> u64 {
        let now = self.made_at;
        let quota = self.charge.quota();
        let is_fixed = quota.algorithm() == Algorithm::FixedWindow;
        now.steady + if is_fixed { quota.window(now.wall).end - now.wall } else { quota.period_ms() }
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        if let Some(cause) = &self.loss {
            self.remote.problems.settlement_lost(&self.charge.limit, &self.charge.key, cause);
        }
    }
}
