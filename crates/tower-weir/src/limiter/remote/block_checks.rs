//! Makes Redis and this instance agree on the blocks that this instance knows of.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::{
    blocks::{Block, Source},
    lifts::Lifts,
    local_state::LocalState,
};
use crate::{
    model::{Charge, StoreError, StoreErrorKind},
    store::{
        Answer, AnswerTime, Listener, Operation,
        redis::{Caller, Failure, RedisStore},
    },
};

pub(crate) struct BlockChecks {
    pub(super) store: Arc<RedisStore>,
    pub(super) local_state: Arc<LocalState>,
    pub(super) lifts: Arc<Lifts>,
}

impl BlockChecks {
    /// Checks up to `max_count` of the blocks that Redis does not have or may have lost. Returns whether any check has
    /// succeeded.
    pub(super) async fn check_due(&self, max_count: usize) -> bool {
        self.check_each(self.local_state.blocks.next_due(max_count)).await
    }

    /// Checks up to `max_count` of the blocks that Redis had. This finds those that were lifted without a line in the log
    /// of lifts, or whose line was pushed out before this instance read it.
    pub(crate) async fn check_known(&self, max_count: usize) {
        self.check_each(self.local_state.blocks.next_known(max_count)).await;
    }

    /// Returns whether the key is still blocked.
    pub(super) async fn check(&self, block: &Block, deadline: Instant) -> Result<bool, StoreError> {
        match block.source {
            Source::Redis { losses, .. } => self.check_is_there(block, losses, deadline).await,
            Source::Pending => self.send(&block.charge(), deadline).await,
            Source::Lifted { .. } => self.check_is_gone(&block.charge(), deadline).await,
        }
    }

    /// A block that Redis no longer has was lifted, unless Redis has lost data more often than `losses`. In that case it
    /// is sent again.
    async fn check_is_there(
        &self,
        block: &Block,
        losses: u64,
        deadline: Instant,
    ) -> Result<bool, StoreError> {
        let charge = block.charge();
        let LocalState { blocks, clock, .. } = &*self.local_state;
        let earliest = clock.steady_ms();
        let in_redis = self.ask(Operation::Peek, charge.clone(), deadline).await?.first().blocked;
        let answered = AnswerTime { earliest, latest: clock.steady_ms() };
        // If the block in Redis is shorter, it is a different block, and the remembered one has gone.
        if in_redis >= block.min_left(clock) {
            if in_redis == 0 {
                blocks.lift_if_unchanged(block, self.local_state.losses());
            }
            return Ok(in_redis > 0);
        }
        if in_time(deadline, self.has_lost_data(&charge, losses)).await?? {
            return self.send(&charge, deadline).await;
        }
        blocks.lift_if_unchanged(block, self.local_state.losses());
        self.local_state.forget_local_count(&charge);
        if in_redis > 0 {
            self.local_state.note_block(&charge, in_redis, answered);
        }
        Ok(in_redis > 0)
    }

    /// Lifts a block again if it has come back.
    async fn check_is_gone(&self, charge: &Charge, deadline: Instant) -> Result<bool, StoreError> {
        let is_blocked = self.ask(Operation::Peek, charge.clone(), deadline).await?.first().blocked > 0;
        // The answer has replaced the lifted block, unless it showed the very same one.
        if is_blocked
            && self.local_state.blocks.get_any(charge.counter).is_some_and(|block| block.is_lifted())
        {
            self.ask(Operation::Unblock, charge.clone(), deadline).await?;
            return Ok(false);
        }
        Ok(is_blocked)
    }

    /// Sends the known block, unless it has been lifted since it began.
    async fn send(&self, charge: &Charge, deadline: Instant) -> Result<bool, StoreError> {
        // If the log cannot be read now, a lift in it is applied later, and undoes this.
        let _ = in_time(deadline, self.lifts.read()).await?;
        let LocalState { blocks, clock, .. } = &*self.local_state;
        let Some(block) = blocks.get(charge.counter) else { return Ok(false) };
        blocks.mark_sent(charge.counter);
        let parts = [charge.clone().cost(block.left(clock)).into()].into();
        let result = self.store.run(Operation::Block, parts, deadline, Caller::Background).await;
        if result.as_ref().is_err_and(|failure| !failure.may_have_run()) {
            blocks.mark_not_run(charge.counter);
        }
        Ok(result.map_err(Failure::into_error)?.first().blocked > 0)
    }

    /// Returns whether any check has succeeded.
    async fn check_each(&self, blocks: Vec<Block>) -> bool {
        let deadline = self.store.deadline();
        let check = async |block: &Block| {
            let result = self.check(block, deadline).await;
            // Asking again would not help with a key that is not Weir's.
            if !result.as_ref().is_err_and(|error| error.kind() != StoreErrorKind::BadKey) {
                self.local_state.blocks.checked(block.charge().counter);
            }
            result.is_ok()
        };
        join_all(blocks.iter().map(check)).await.contains(&true)
    }

    async fn has_lost_data(&self, charge: &Charge, known_losses: u64) -> Result<bool, StoreError> {
        if self.local_state.losses() == known_losses {
            match self.store.primary_for(&charge.key).await?.check_for_loss().await {
                Err(error) if error.kind().is_temporary() || error.kind() == StoreErrorKind::OutOfMemory => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(self.local_state.losses() > known_losses)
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

async fn in_time<T>(deadline: Instant, work: impl Future<Output = T>) -> Result<T, StoreError> {
    let too_late =
        |_| StoreError::new(StoreErrorKind::Timeout, "Redis did not say in time whether a block was lifted");
    timeout_at(deadline, work).await.map_err(too_late)
}
