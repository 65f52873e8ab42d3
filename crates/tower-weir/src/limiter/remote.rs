//! Redis as the limiter uses it: every change also reaches the table of recent denials.

use smallvec::smallvec;
use tokio::time::Instant;

use super::recent::Recent;
use crate::{
    charge::Charge,
    clock::Clock,
    error::{StoreError, StoreErrorKind},
    observe::{self, Throttle},
    store::{
        Answer, Operation,
        redis::{Caller, Failure, RedisStore},
    },
};

pub(super) struct Remote {
    pub(super) store: RedisStore,
    pub(super) recent: Recent,
    pub(super) clock: Clock,
    overload_warning: Throttle,
    bad_key_warning: Throttle,
}

impl Remote {
    pub(super) fn new(store: RedisStore, clock: Clock) -> Self {
        Self {
            store,
            recent: Recent::new(clock.clone()),
            clock,
            overload_warning: Throttle::new(),
            bad_key_warning: Throttle::new(),
        }
    }

    /// Makes the charges of one script, all or none.
    pub(super) async fn charge<'a>(
        &self,
        charges: impl Iterator<Item = &'a Charge> + Clone,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let asked = self.recent.asking(charges.clone());
        let answer =
            self.store.run(Operation::Charge, charges.clone().cloned().collect(), deadline, caller).await?;
        self.recent.answered(asked, charges, &answer);
        Ok(answer)
    }

    /// Runs an operation on one counter, outside any request's decision.
    pub(super) async fn run(
        &self,
        operation: Operation,
        charge: &Charge,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let changes = operation != Operation::Peek;
        if changes {
            self.recent.forget(charge);
        }
        let result =
            self.store.run(operation, smallvec![charge.clone()], self.store.deadline(), caller).await;
        // If the change was redirected, a denial may have overtaken it and been remembered meanwhile.
        if changes {
            self.recent.forget(charge);
        }
        result
    }

    /// Counts a failure, and logs the kinds that the breaker does not.
    pub(super) fn report(&self, failure: Failure) -> StoreError {
        let error = failure.into_error();
        observe::store_error(&error);
        let due = match error.kind() {
            StoreErrorKind::Overloaded => self.overload_warning.due(),
            StoreErrorKind::BadKey => self.bad_key_warning.due(),
            _ => None,
        };
        if let Some(requests) = due {
            tracing::warn!(requests, kind = error.kind().label(), %error, "Redis could not decide some requests");
        }
        error
    }
}
