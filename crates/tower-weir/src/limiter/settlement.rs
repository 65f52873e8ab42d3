//! Corrects a charge in Redis after the fact.
//!
//! A settlement that certainly did not run is tried again until its window has ended. One that may have
//! run is never sent again, because running it twice would be worse than losing it.

use std::{sync::Arc, time::Duration};

use super::{
    outbox::{self, Outbox, Priority, Ticket},
    remote::Remote,
};
use crate::{
    charge::Charge,
    error::StoreErrorKind,
    quota::Algorithm,
    store::{Operation, redis::Caller},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// A refund or a forced charge. `charge` has the difference as its cost.
struct Settlement {
    remote: Arc<Remote>,
    operation: Operation,
    charge: Charge,
    /// Why the settlement is lost if it is dropped now. It is `None` once Redis has run it.
    loss: Option<String>,
}

/// Queues a settlement, without waiting for it.
pub(super) fn send(remote: &Arc<Remote>, outbox: &Outbox, operation: Operation, charge: Charge) {
    let mut settlement = Settlement { remote: remote.clone(), operation, charge, loss: None };
    let Some(ticket) = outbox.admit(Priority::Owed) else {
        settlement.loss = Some("too many are waiting for Redis".to_owned());
        return;
    };
    outbox::start(settlement.deliver(ticket), || remote.store.runtime());
}

impl Settlement {
    async fn deliver(mut self, mut ticket: Ticket) {
        let window_ends = self.window_ends();
        self.loss = Some("its runtime ended; call `Limiter::flush` before the process exits".to_owned());
        self.loss = loop {
            let Err(failure) = self.remote.run(self.operation, &self.charge, Caller::Background).await else {
                break None;
            };
            let (may_have_run, error) = (failure.may_have_run(), failure.into_error());
            if may_have_run {
                break Some(format!("it may have run, so it is not sent again: {error}"));
            }
            if error.kind() == StoreErrorKind::BadKey {
                break Some(error.to_string());
            }
            ticket.back_off(RETRY_INTERVAL).await;
            if self.remote.clock.steady_ms() >= window_ends {
                break Some(format!("its window ended first: {error}"));
            }
        };
    }

    /// After this time, on the steady clock, the units that it corrects no longer count.
    fn window_ends(&self) -> u64 {
        let (now, quota) = (self.remote.clock.now(), self.charge.quota());
        let period = quota.period_ms();
        let elapsed = if quota.algorithm() == Algorithm::FixedWindow { now.wall % period } else { 0 };
        now.steady + period - elapsed
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        if let Some(cause) = &self.loss {
            tracing::debug!(limit = self.charge.limit.name(), key = %self.charge.key, cause, "a settlement was lost");
        }
    }
}
