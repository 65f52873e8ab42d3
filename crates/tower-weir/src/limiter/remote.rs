//! Redis as the limiter uses it: every change also reaches the table of recent denials.

use std::sync::Arc;

use tokio::time::Instant;

use super::recent::Recent;
use crate::{
    model::{Charge, Clock, StoreError},
    observe::Problems,
    store::{
        Answer, Operation,
        redis::{Caller, Failure, RedisStore},
    },
};

pub(crate) struct Remote {
    pub(super) store: RedisStore,
    pub(super) recent: Recent,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
}

impl Remote {
    pub(super) fn new(store: RedisStore, clock: Clock, problems: Arc<Problems>) -> Self {
        Self { store, recent: Recent::new(clock.clone()), clock, problems }
    }

    /// Makes the charges of one script, all or none.
    pub(super) async fn charge<'a>(
        &self,
        charges: impl Iterator<Item = &'a Charge> + Clone,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let asked = self.recent.asking(charges.clone());
        let answer = self.send(Operation::Charge, charges.clone(), deadline, caller).await?;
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
        let result = self.send(operation, std::iter::once(charge), self.store.deadline(), caller).await;
        // If the change was redirected, a denial may have overtaken it and been remembered meanwhile.
        if changes {
            self.recent.forget(charge);
        }
        result
    }

    async fn send<'a>(
        &self,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge> + Clone,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        loop {
            match self.store.run(operation, charges.clone().cloned().collect(), deadline, caller).await {
                // This happens at most once to a job, as the store stays a Cluster.
                Err(Failure::Rerouted) => {}
                result => return result,
            }
        }
    }

    /// Counts and logs a failure.
    pub(super) fn report(&self, failure: Failure) -> StoreError {
        let error = failure.into_error();
        self.problems.store_error(&error);
        error
    }
}
