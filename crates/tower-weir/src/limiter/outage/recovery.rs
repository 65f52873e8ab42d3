//! Brings Redis what it has missed, and checks the blocks that this instance remembers against it.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{BoxFuture, TryFutureExt, join_all, try_join_all};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    blocks::{Block, Source},
    callers::Callers,
    catch_up,
    local_state::LocalState,
    loss::{self, Loss},
};
use crate::{
    algorithm::Reading,
    limiter::outbox,
    model::{Charge, CounterId, Limit, StoreError, StoreErrorKind},
    store::{
        Answer, Operation,
        redis::{Caller, Failure, Periodic, RedisStore},
    },
};

/// Only one page is on its way at a time. So however long the outage was, catching up delays a request by the few
/// milliseconds that Redis takes for one.
const PAGE: usize = 512;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const BLOCKS_PER_WATCH: usize = 256;

pub(crate) struct Recovery {
    store: Arc<RedisStore>,
    pub(crate) local_state: Arc<LocalState>,
    loss: Loss,
    callers: Callers,
    has_new_caller: Arc<Notify>,
    task: Periodic,
}

impl Recovery {
    pub(crate) fn new(store: Arc<RedisStore>, local_state: Arc<LocalState>) -> Self {
        let (loss, has_new_caller, task) = Default::default();
        Self { store, local_state, loss, callers: Callers::new(), has_new_caller, task }
    }

    /// Queues the counters' pending usage and blocks ahead of an operation on them. Without this, a key that was
    /// spent or blocked during an outage would be admitted again until the backlog reached it. If the operation must
    /// wait for something, this returns a future, which gives the operation to send.
    #[inline]
    pub(crate) fn prepare<'a>(
        self: &Arc<Self>,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge>,
        deadline: Instant,
    ) -> Option<BoxFuture<'_, Result<Operation, Failure>>> {
        // A command that only reads must leave no marker behind.
        if operation != Operation::Peek {
            self.keep_running();
        }
        if self.local_state.backlog_len() == 0 && self.local_state.blocks.is_empty() {
            return None;
        }
        self.prepare_each(operation, charges, deadline)
    }

    #[inline(never)]
    fn prepare_each<'a>(
        self: &Arc<Self>,
        operation: Operation,
        charges: impl Iterator<Item = &'a Charge>,
        deadline: Instant,
    ) -> Option<BoxFuture<'_, Result<Operation, Failure>>> {
        let mut blocks = Vec::new();
        for charge in charges {
            if matches!(operation, Operation::Refund { mark: Reading::LATEST })
                && self.has_usage_for(charge.counter)
            {
                return Some(Box::pin(
                    self.send_usage_first(charge.counter, deadline).map_ok(move |()| operation),
                ));
            }
            if self.local_state.backlog_len() > 0 && charge.quota().is_long_window() {
                for adjustment in self.local_state.with_backlog(|backlog| backlog.take(charge.counter)) {
                    let sending = catch_up::send(&self.store, &self.local_state, adjustment, deadline);
                    outbox::start(async { _ = sending.await }, || self.store.runtime());
                }
            }
            if operation == Operation::Charge {
                blocks.extend(self.local_state.blocks.get(charge.counter));
            }
        }
        if blocks.is_empty() {
            return None;
        }
        Some(Box::pin(async move {
            let checked = try_join_all(blocks.iter().map(|block| self.check_block(block, deadline))).await;
            // Redis could lose the block between the check and the charge, and would then admit the request.
            let is_blocked = checked.map_err(Failure::NotRun)?.contains(&true);
            Ok(if is_blocked { Operation::Deny } else { operation })
        }))
    }

    fn has_usage_for(&self, counter: CounterId) -> bool {
        self.local_state.with_backlog(|backlog| backlog.has(counter))
    }

    /// Redis can only refund usage that it has. So a refund first sends the counter's pending usage. If that fails,
    /// the refund joins the backlog behind it.
    async fn send_usage_first(&self, counter: CounterId, deadline: Instant) -> Result<(), Failure> {
        let adjustments = self.local_state.with_backlog(|backlog| backlog.take(counter));
        join_all(
            adjustments
                .into_iter()
                .map(|adjustment| catch_up::send(&self.store, &self.local_state, adjustment, deadline)),
        )
        .await;
        if self.has_usage_for(counter) {
            let problem = "the refund waits for earlier usage that has not reached Redis yet";
            return Err(Failure::NotRun(StoreError::new(StoreErrorKind::Overloaded, problem)));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn keep_running(self: &Arc<Self>) {
        self.task.ensure(&self.store, || run(Arc::downgrade(self), self.has_new_caller.clone()));
    }

    /// Notes an outbound call under this limit.
    pub(crate) fn note_call(self: &Arc<Self>, limit: &Limit) {
        if self.callers.note_call(limit) {
            self.keep_running();
            self.has_new_caller.notify_one();
        }
    }

    /// How many instances have recently made outbound calls under this limit.
    pub(crate) fn callers(&self, limit: &Limit) -> u64 {
        self.callers.count(limit)
    }

    /// Keeps other instances from taking the reset of a blocked counter for an eviction, and putting its block back.
    pub(crate) async fn note_reset(&self, charge: &Charge) -> Result<(), StoreError> {
        if !self.store.may_evict() {
            return Ok(());
        }
        let is_blocked = match self.ask(Operation::Peek, charge.clone(), self.store.deadline()).await {
            Ok(answer) => answer.first().blocked > 0,
            Err(error) if loss::may_pass(&error) => return Err(error),
            Err(_) => false,
        };
        // By now the server has said whether it evicts.
        if is_blocked && self.store.may_evict() {
            loss::note_reset(&self.store, charge).await
        } else {
            Ok(())
        }
    }

    /// Sends all pending usage and blocks. It gives up when nothing has arrived for one timeout.
    pub(crate) async fn flush(&self) {
        let mut least = self.local_state.pending();
        let mut deadline = self.store.deadline();
        while least > 0 && Instant::now() < deadline {
            if !timeout_at(deadline, self.catch_up()).await.unwrap_or(false) {
                sleep(Duration::from_millis(10)).await;
            }
            let pending = self.local_state.pending();
            if pending < least {
                (least, deadline) = (pending, self.store.deadline());
            }
        }
    }

    /// Sends one page of pending usage and blocks, and returns whether any of it arrived.
    async fn catch_up(&self) -> bool {
        let deadline = self.store.deadline();
        let blocks = self.local_state.blocks.next_to_check(true, PAGE);
        let blocks = join_all(blocks.iter().map(|block| self.check_block(block, deadline)));
        let page = self.local_state.with_backlog(|backlog| backlog.take_page(PAGE));
        if page.is_empty() {
            return blocks.await.iter().any(Result::is_ok);
        }
        let adjustments = join_all(
            page.into_iter()
                .map(|adjustment| catch_up::send(&self.store, &self.local_state, adjustment, deadline)),
        );
        // Dropping an adjustment in flight would leave its result unknown. So they run as a task, which goes on if a
        // flush gives up.
        let (blocks, adjustments) = tokio::join!(blocks, tokio::spawn(adjustments));
        blocks.iter().any(Result::is_ok) || adjustments.is_ok_and(|adjustments| adjustments.contains(&true))
    }

    /// Makes Redis and this instance agree on a block. One that Redis no longer has was lifted, unless Redis has lost data.
    /// Returns whether the key is still blocked.
    async fn check_block(&self, block: &Block, deadline: Instant) -> Result<bool, StoreError> {
        let charge = block.charge();
        let local_state = &self.local_state;
        if let Source::Redis { losses, .. } = block.source {
            let asked = Instant::now();
            let in_redis = self.ask(Operation::Peek, charge.clone(), deadline).await?.first().blocked;
            let round_trip = asked.elapsed();
            // If the block in Redis is shorter, it is a different block, and the remembered one has gone.
            if in_redis >= block.min_left(&local_state.clock) {
                if in_redis == 0 {
                    local_state.blocks.remove(charge.counter, Some(block));
                }
                return Ok(in_redis > 0);
            }
            let timed_out = |_| {
                StoreError::new(
                    StoreErrorKind::Timeout,
                    "Redis did not say in time whether a block was lifted",
                )
            };
            if !timeout_at(deadline, self.was_lost(&charge, losses)).await.map_err(timed_out)?? {
                local_state.blocks.remove(charge.counter, Some(block));
                local_state.forget_short(&charge);
                if in_redis > 0 {
                    local_state.note_block(&charge, in_redis, round_trip);
                }
                return Ok(in_redis > 0);
            }
            local_state.blocks.mark_pending(charge.counter);
        }
        let answer =
            self.ask(Operation::Block, charge.cost(block.left(&local_state.clock)), deadline).await?;
        Ok(answer.first().blocked > 0)
    }

    /// Whether a counter is missing because Redis has lost data. `losses` is how often Redis had lost data when the
    /// counter was last seen.
    async fn was_lost(&self, charge: &Charge, losses: u64) -> Result<bool, StoreError> {
        let has_lost = || self.local_state.losses.load(Relaxed) > losses;
        if !has_lost() {
            let primary = self.store.primary_for(&charge.key).await?;
            match self.loss.check(&self.store, &primary, &self.local_state).await {
                Err(error) if loss::may_pass(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(has_lost() && !loss::was_reset(&self.store, charge).await?)
    }

    async fn ask(
        &self,
        operation: Operation,
        charge: Charge,
        deadline: Instant,
    ) -> Result<Answer, StoreError> {
        self.store
            .run(operation, [charge].into(), deadline, Caller::Background)
            .await
            .map_err(Failure::into_error)
    }

    async fn watch(&self) {
        // What fails here fails for requests too, and is reported there.
        let primaries = self.store.primaries();
        join_all(primaries.iter().map(|primary| self.loss.check(&self.store, primary, &self.local_state)))
            .await;
        let blocks = self.local_state.blocks.next_to_check(false, BLOCKS_PER_WATCH);
        let deadline = self.store.deadline();
        join_all(blocks.iter().map(|block| self.check_block(block, deadline))).await;
    }
}

/// Runs until the limiter is gone. The three loops run concurrently, so that a shard that hangs one of them does not
/// hold up the others.
async fn run(recovery: Weak<Recovery>, has_new_caller: Arc<Notify>) {
    let catch_up = async {
        while let Some(recovery) = recovery.upgrade() {
            if !recovery.catch_up().await {
                drop(recovery);
                sleep(RETRY_INTERVAL).await;
            }
        }
    };
    let watch = async {
        while let Some(recovery) = recovery.upgrade() {
            recovery.watch().await;
            drop(recovery);
            sleep(WATCH_INTERVAL).await;
        }
    };
    let count_callers = async {
        while let Some(recovery) = recovery.upgrade() {
            recovery.callers.renew(&recovery.store).await;
            drop(recovery);
            let _ = timeout(WATCH_INTERVAL, has_new_caller.notified()).await;
        }
    };
    tokio::join!(catch_up, watch, count_callers);
}
