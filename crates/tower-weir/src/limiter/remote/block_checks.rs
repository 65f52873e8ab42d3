//! Makes Redis and this instance agree on the blocks that this instance knows of.

use std::sync::Arc;

use futures_util::future::join_all;
use redis::cmd;
use tokio::time::{Instant, timeout_at};

use super::{
    blocks::{Block, Source},
    local_state::LocalState,
    loss::Loss,
};
use crate::{
    model::{Charge, StoreError, StoreErrorKind, identity},
    store::{
        Answer, AnswerTime, Operation,
        redis::{Caller, Failure, RedisStore},
    },
};

/// A reset's note lasts long enough for every instance to have checked its blocks.
const RESET_NOTE_MS: u64 = 120_000;

pub(crate) struct BlockChecks {
    store: Arc<RedisStore>,
    local_state: Arc<LocalState>,
    loss: Arc<Loss>,
}

impl BlockChecks {
    pub(super) fn new(store: Arc<RedisStore>, local_state: Arc<LocalState>, loss: Arc<Loss>) -> Self {
        Self { store, local_state, loss }
    }

    /// Sends up to `max_count` of the blocks that Redis does not have, and returns whether any has arrived.
    pub(super) async fn send_pending(&self, max_count: usize) -> bool {
        self.check_each(self.local_state.blocks.next_to_check(true, max_count)).await
    }

    /// Checks up to `max_count` of the blocks that Redis had, to find those that were lifted or lost.
    pub(crate) async fn check_known(&self, max_count: usize) {
        self.check_each(self.local_state.blocks.next_to_check(false, max_count)).await;
    }

    /// A block that Redis no longer has was lifted, unless Redis has lost data. In that case it is sent again.
    /// Returns whether the key is still blocked.
    pub(super) async fn check(&self, block: &Block, deadline: Instant) -> Result<bool, StoreError> {
        let charge = block.charge();
        let LocalState { blocks, clock, .. } = &*self.local_state;
        if let Source::Redis { losses, .. } = block.source {
            let earliest = clock.steady_ms();
            let in_redis = self.ask(Operation::Peek, charge.clone(), deadline).await?.first().blocked;
            let answered = AnswerTime { earliest, latest: clock.steady_ms() };
            // If the block in Redis is shorter, it is a different block, and the remembered one has gone.
            if in_redis >= block.min_left(clock) {
                if in_redis == 0 {
                    blocks.remove(charge.counter, Some(block));
                }
                return Ok(in_redis > 0);
            }
            let was_lost = timeout_at(deadline, self.was_lost(&charge, losses)).await.map_err(|_| {
                StoreError::new(
                    StoreErrorKind::Timeout,
                    "Redis did not say in time whether a block was lifted",
                )
            });
            if !was_lost?? {
                blocks.remove(charge.counter, Some(block));
                self.local_state.forget_local_count(&charge);
                if in_redis > 0 {
                    self.local_state.note_block(&charge, in_redis, answered);
                }
                return Ok(in_redis > 0);
            }
            blocks.mark_pending(charge.counter);
        }
        let answer = self.ask(Operation::Block, charge.cost(block.left(clock)), deadline).await?;
        Ok(answer.first().blocked > 0)
    }

    /// On a Redis that evicts, a counter that was reset looks like one that was evicted, and instances that remember
    /// its block would put that back. So the reset of a blocked counter leaves a note.
    pub(crate) async fn note_reset(&self, charge: &Charge) -> Result<(), StoreError> {
        if !self.store.may_evict() {
            return Ok(());
        }
        let is_blocked = match self.ask(Operation::Peek, charge.clone(), self.store.deadline()).await {
            Ok(answer) => answer.first().blocked > 0,
            Err(error) if error.kind().is_temporary() => return Err(error),
            Err(_) => false,
        };
        // By now the server has said whether it evicts.
        if !is_blocked || !self.store.may_evict() {
            return Ok(());
        }
        let name = self.reset_note(charge);
        self.store.query(&charge.key, cmd("SET").arg(name).arg(1).arg("PX").arg(RESET_NOTE_MS)).await
    }

    /// Returns whether any check has succeeded.
    async fn check_each(&self, blocks: Vec<Block>) -> bool {
        let deadline = self.store.deadline();
        join_all(blocks.iter().map(|block| self.check(block, deadline))).await.iter().any(Result::is_ok)
    }

    /// Whether a counter is missing because Redis has lost data. `losses` is how often Redis had lost data when the
    /// counter was last seen.
    async fn was_lost(&self, charge: &Charge, losses: u64) -> Result<bool, StoreError> {
        let has_lost = || self.local_state.losses() > losses;
        if !has_lost() {
            let primary = self.store.primary_for(&charge.key).await?;
            match self.loss.check(&primary).await {
                Err(error) if error.kind().is_temporary() => return Err(error),
                _ => {}
            }
        }
        if !has_lost() {
            return Ok(false);
        }
        let was_reset: bool =
            self.store.query(&charge.key, cmd("EXISTS").arg(self.reset_note(charge))).await?;
        Ok(!was_reset)
    }

    fn reset_note(&self, charge: &Charge) -> String {
        let name = format!("reset={}", charge.limit.series().text());
        identity::redis_key_beside(self.store.prefix(), &charge.key, &name)
    }

    async fn ask(
        &self,
        operation: Operation,
        charge: Charge,
        deadline: Instant,
    ) -> Result<Answer, StoreError> {
        let parts = [charge.into()].into();
        self.store.run(operation, parts, deadline, Caller::Background).await.map_err(Failure::into_error)
    }
}
