//! Redis as the limiter uses it. A counter's pending usage is sent ahead of any other operation on it, and every
//! change reaches the table of recent denials.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    outage::{LocalState, Recovery},
    recent::Recent,
};
use crate::{
    algorithm::Reading,
    model::{Charge, Clock, StoreError},
    observe::Problems,
    store::{
        Answer, Operation,
        redis::{Caller, Failure, RedisStore},
    },
};

pub(crate) struct Remote {
    pub(super) store: Arc<RedisStore>,
    pub(crate) recovery: Arc<Recovery>,
    pub(super) recent: Recent,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
}

impl Remote {
    pub(super) fn new(
        store: RedisStore,
        local_state: Arc<LocalState>,
        clock: Clock,
        problems: Arc<Problems>,
    ) -> Self {
        let store = Arc::new(store);
        let recovery = Arc::new(Recovery::new(store.clone(), local_state));
        Self { store, recovery, recent: Recent::new(clock.clone()), clock, problems }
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
            let operation = match self.recovery.prepare(operation, charges.clone(), deadline) {
                Some(prepared) => prepared.await?,
                None => operation,
            };
            match self.store.run(operation, charges.clone().cloned().collect(), deadline, caller).await {
                // This happens at most once to a job, as the store stays a Cluster.
                Err(Failure::Rerouted) => {}
                // The block has gone since it was checked, so it must be checked again.
                Ok(answer) if operation == Operation::Deny && answer.readings.iter().all(Reading::fits) => {}
                result => return result,
            }
        }
    }

    pub(crate) fn local_state(&self) -> &LocalState {
        &self.recovery.local_state
    }

    /// Counts and logs a failure.
    pub(super) fn report(&self, failure: Failure) -> StoreError {
        let error = failure.into_error();
        self.problems.store_error(&error);
        error
    }
}
