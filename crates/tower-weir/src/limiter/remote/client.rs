//! Every call that the limiter makes on a counter in Redis. The counter's pending usage and its block go first.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::try_join_all;
use smallvec::SmallVec;
use tokio::{sync::Notify, time::Instant};

use super::{
    block_checks::BlockChecks,
    blocks::Block,
    callers::Callers,
    local_state::LocalState,
    loss::Loss,
    sender::{FirstTry, PAGE, Sender},
};
use crate::{
    algorithm::Reading,
    model::{Charge, Clock, StoreError},
    store::{
        Answer, Operation, Part, Parts,
        redis::{Caller, Failure, RedisStore},
    },
};

pub(crate) struct Remote {
    pub(crate) store: Arc<RedisStore>,
    pub(crate) local_state: Arc<LocalState>,
    pub(crate) loss: Arc<Loss>,
    pub(crate) block_checks: BlockChecks,
    pub(crate) callers: Callers,
    pub(crate) clock: Clock,
    sender: Sender,
    has_written: AtomicBool,
    /// Is notified when the limiter first does more than read.
    pub(crate) first_write: Notify,
}

impl Remote {
    pub(crate) fn new(store: RedisStore, local_state: Arc<LocalState>) -> Self {
        let store = Arc::new(store);
        let loss = Arc::new(Loss::new(store.clone(), local_state.clone()));
        Self {
            block_checks: BlockChecks::new(store.clone(), local_state.clone(), loss.clone()),
            sender: Sender { store: store.clone(), local_state: local_state.clone() },
            callers: Callers::new(),
            clock: local_state.clock.clone(),
            has_written: AtomicBool::new(false),
            first_write: Notify::new(),
            store,
            local_state,
            loss,
        }
    }

    /// Runs an operation on one counter, outside any request's decision.
    pub(crate) async fn run(
        &self,
        operation: Operation,
        part: Part,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let parts = || [part.clone()].into();
        self.send(operation, std::iter::once(&part.charge), parts, self.store.deadline(), caller).await
    }

    /// Does the same for a caller that waits, and counts and logs a failure.
    pub(crate) async fn request(&self, operation: Operation, charge: &Charge) -> Result<Answer, StoreError> {
        let result = self.run(operation, charge.clone().into(), Caller::Request).await;
        result.map_err(|failure| self.report(failure))
    }

    /// Runs an operation on the `charges` in one script, all or none. `parts` makes them into what is sent.
    pub(crate) async fn send<'a>(
        &self,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge> + Clone,
        parts: impl Fn() -> Parts,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        if operation != Operation::Peek {
            self.note_write();
        }
        loop {
            charges.clone().for_each(|charge| self.sender.send_ahead_of(charge, deadline));
            let mut operation = operation;
            if operation == Operation::Charge && !self.local_state.blocks.is_empty() {
                let blocks = charges.clone().filter_map(|charge| self.local_state.blocks.get(charge.counter));
                // Redis could lose a block between the check and the charge, and would then admit the request.
                if Box::pin(self.is_any_blocked(blocks.collect(), deadline)).await.map_err(Failure::NotRun)? {
                    operation = Operation::Deny;
                }
            }
            match self.store.run(operation, parts(), deadline, caller).await {
                // This happens at most once to a call, as the store stays a Cluster.
                Err(Failure::Rerouted) => {}
                // The block has gone since it was checked, so it must be checked again.
                Ok(answer) if operation == Operation::Deny && answer.readings.iter().all(Reading::fits) => {}
                result => return result,
            }
        }
    }

    /// Forces or refunds a charge, without waiting for it.
    pub(crate) fn adjust(&self, operation: Operation, charge: &Charge) -> FirstTry {
        self.note_write();
        self.sender.submit(operation, charge)
    }

    /// Sends one page of the pending adjustments and blocks, and returns whether that has made progress.
    pub(crate) async fn catch_up(&self) -> bool {
        let (blocks, adjustments) =
            tokio::join!(self.block_checks.send_pending(PAGE), self.sender.send_page());
        blocks || adjustments
    }

    /// Whether the limiter has done more than read. A command that only reads must leave no marker behind.
    pub(crate) fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }

    /// Counts and logs a failure.
    pub(crate) fn report(&self, failure: Failure) -> StoreError {
        let error = failure.into_error();
        self.local_state.problems.store_error(&error);
        error
    }

    #[inline]
    fn note_write(&self) {
        if !self.has_written() {
            self.has_written.store(true, Relaxed);
            self.first_write.notify_one();
        }
    }

    async fn is_any_blocked(
        &self,
        blocks: SmallVec<[Block; 1]>,
        deadline: Instant,
    ) -> Result<bool, StoreError> {
        let checks = blocks.iter().map(|block| self.block_checks.check(block, deadline));
        Ok(try_join_all(checks).await?.contains(&true))
    }
}
