//! Every call that the limiter makes on a counter in Redis. The counter's pending usage and its block go first.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use smallvec::SmallVec;
use tokio::time::{Instant, sleep};
use tracing::{Level, Span};

use super::{
    block_checks::BlockChecks,
    blocks::Block,
    callers::Callers,
    lifts::Lifts,
    local_state::LocalState,
    outage::Doubt,
    sender::{FirstTry, PAGE, Sender},
};
use crate::{
    algorithm::Reading,
    model::{Charge, Clock, Quota, StoreError, StoreErrorKind},
    store::{
        Answer, Operation, Part, Parts,
        redis::{Caller, Failure, RedisStore},
    },
};

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

#[cfg(feature = "toml")]
tokio::task_local! {
    /// When the caller of the gateway will stop waiting for its answer.
    pub(crate) static CALLERS_DEADLINE: Instant;
}

#[inline]
fn callers_deadline() -> Option<Instant> {
    #[cfg(feature = "toml")]
    return CALLERS_DEADLINE.try_get().ok();
    #[cfg(not(feature = "toml"))]
    None
}

/// The span around a request's wait for Redis, if a subscriber wants it.
#[inline]
fn wait_span<'a>(caller: Caller, charges: impl Iterator<Item = &'a Charge>) -> Option<Span> {
    const TARGET: &str = "tower_weir::redis";
    // With tracing's feature `log`, which axum turns on, even a span that is off would compute its fields.
    if caller != Caller::Request || !tracing::span_enabled!(target: TARGET, Level::DEBUG) {
        return None;
    }
    let limits = Vec::from_iter(charges.map(|charge| charge.limit.name())).join(",");
    Some(tracing::debug_span!(target: TARGET, "rate_limit", limits, otel.kind = "client"))
}

pub(crate) struct Remote {
    pub(crate) store: Arc<RedisStore>,
    pub(crate) local_state: Arc<LocalState>,
    pub(crate) lifts: Arc<Lifts>,
    pub(crate) block_checks: BlockChecks,
    pub(crate) callers: Callers,
    pub(crate) clock: Clock,
    sender: Sender,
}

impl Remote {
    pub(crate) fn new(store: RedisStore, local_state: Arc<LocalState>) -> Self {
        let store = Arc::new(store);
        let lifts = Arc::new(Lifts::new(store.clone(), local_state.clone()));
        Self {
            block_checks: BlockChecks {
                store: store.clone(),
                local_state: local_state.clone(),
                lifts: lifts.clone(),
            },
            sender: Sender { store: store.clone(), local_state: local_state.clone() },
            callers: Callers::new(),
            clock: local_state.clock.clone(),
            store,
            local_state,
            lifts,
        }
    }

    /// The deadline of a decision that starts now. If the instance is still asleep, its request has waited for that in vain.
    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        let waited = if self.local_state.traffic.is_asleep() { self.max_wake_time() } else { Duration::ZERO };
        let deadline = self.store.deadline() - waited;
        callers_deadline().map_or(deadline, |callers| callers.min(deadline))
    }

    /// The part of its deadline for which a request waits for fresh overrides. It is under half, because a shorter silence
    /// is not blamed on Redis.
    pub(crate) fn max_wake_time(&self) -> Duration {
        let left = callers_deadline().map_or(Duration::MAX, |callers| callers - Instant::now());
        self.store.timeout().min(left) * 2 / 5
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
            self.local_state.traffic.start_writing();
        }
        // The span only measures the wait, so it is never entered. It ends when it is dropped.
        let _wait = wait_span(caller, charges.clone());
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
                // A denial charges nothing even if it has run, so a request that is then served must still be counted.
                Err(failure) if operation == Operation::Deny && failure.may_have_run() => {
                    return Err(Failure::NotRun(failure.into_error()));
                }
                result => return result,
            }
        }
    }

    /// A quota of the counter that the key's block record names, if it has a record.
    pub(crate) async fn blocked_quota(&self, charge: &Charge) -> Result<Option<Quota>, StoreError> {
        let mut name = Vec::new();
        charge.limit.series().write_record_key(&mut name, self.store.prefix(), &charge.key, "block");
        let [record]: [Option<Vec<u8>>; 1] =
            self.store.query(&charge.key, redis::cmd("MGET").arg(name)).await?;
        // The record ends with the counter's name, and that with its tag.
        let record = record.unwrap_or_default();
        Ok(String::from_utf8_lossy(&record).rsplit(':').next().and_then(Quota::with_tag))
    }

    /// Forces or refunds a charge, without waiting for it.
    pub(crate) fn adjust(&self, operation: Operation, charge: &Charge) -> FirstTry {
        self.local_state.traffic.start_writing();
        self.sender.submit(operation, charge)
    }

    /// Finds out whether Redis has a charge that had this `position` in a call which ended in `failure`.
    pub(crate) fn doubt(&self, charge: &Charge, position: usize, failure: &Failure) -> Doubt {
        match failure.confirmation() {
            Some(confirmation) if charge.quota().is_billing_period() && charge.cost > 0 => {
                let error = failure.clone().into_error();
                Doubt::Unconfirmed(self.sender.follow_charge(charge, position, confirmation.clone(), error))
            }
            _ if failure.may_have_run() => Doubt::Lasting,
            _ => Doubt::None,
        }
    }

    /// Sends one page of the restorations, the blocks and the adjustments, and returns whether that has made progress.
    pub(crate) async fn catch_up(&self) -> bool {
        self.local_state.look_for_evicted();
        self.local_state.stop_waiting_for_plans(false);
        let (counts, blocks, adjustments) = tokio::join!(biased; self.sender.restore_page(), self.block_checks.check_due(PAGE), self.sender.send_page());
        counts || blocks || adjustments
    }

    /// Waits until Redis has the counter's usage that is pending now, and then reads the counter.
    pub(crate) async fn read_when_sent(&self, charge: &Charge) -> Result<Reading, StoreError> {
        let deadline = self.store.deadline();
        let newest = (charge.counter, self.local_state.with_backlog(|backlog| backlog.serial()));
        let is_pending = || self.local_state.with_backlog(|backlog| backlog.has_up_to(newest));
        loop {
            let reading = self.request(Operation::Peek, charge).await?.first();
            if !is_pending() {
                return Ok(reading);
            }
            if Instant::now() >= deadline {
                return Err(StoreError::new(
                    StoreErrorKind::Timeout,
                    "Redis did not confirm the settlement in time",
                ));
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Calls `report` while no adjustment is in the queue for Redis, so that only those that were sent are in doubt. It
    /// waits for that for one deadline at most.
    pub(crate) async fn while_paused<T>(&self, report: impl FnOnce(&LocalState) -> T) -> T {
        struct Pause<'a>(&'a LocalState);

        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                self.0.with_backlog(|backlog| backlog.pauses -= 1);
            }
        }

        self.local_state.with_backlog(|backlog| backlog.pauses += 1);
        let pause = Pause(&self.local_state);
        let deadline = self.store.deadline() + CHECK_INTERVAL;
        while pause.0.with_backlog(|backlog| backlog.is_sending()) && Instant::now() <= deadline {
            sleep(CHECK_INTERVAL).await;
        }
        report(pause.0)
    }

    /// Counts and logs a failure.
    pub(crate) fn report(&self, failure: Failure) -> StoreError {
        let error = failure.into_error();
        self.local_state.problems.store_error(&error);
        error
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
