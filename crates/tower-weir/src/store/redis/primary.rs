//! One primary, for the commands that are not about a counter.

use std::sync::Arc;

use redis::Cmd;

#[cfg(feature = "toml")]
use super::connect::facts::Facts;
use super::{
    connect::facts::Info,
    driver::{LossCheck, Server},
    failure::{Failure, store_error},
    replies::Replies,
};
use crate::model::{Clock, Key, StoreError, StoreErrorKind, identity};

pub(crate) struct Primary(pub(super) Arc<Server>);

impl Primary {
    pub(crate) fn name(&self) -> &str {
        &self.0.shared.name
    }

    /// A key that it holds.
    pub(crate) fn key(&self) -> Key {
        self.0.shared.probe_key.lock().clone()
    }

    /// The command must be safe to send twice.
    pub(crate) async fn query<T: redis::FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        self.0.query(command, false).await.map_err(Failure::into_error)
    }

    /// Sends the commands in one pipeline. Each must be safe to send twice. It fails if the server is unavailable, and
    /// not if it refuses one of them.
    pub(crate) async fn query_all(&self, commands: Vec<Cmd>) -> Result<Replies, StoreError> {
        let replies = self.0.query_all(commands).await.map_err(Failure::into_error)?;
        Ok(Replies::new(replies))
    }

    /// The command whose reply [`Replies::take_time_ms`] reads.
    pub(crate) fn time_command(&self, prefix: &str, clock: &Clock) -> Cmd {
        let name = identity::redis_key_beside(prefix, &self.key(), "marker");
        if clock.supplied_ms().is_some() {
            // This only shows that the server answers.
            redis::cmd("EXISTS").arg(name).take()
        } else if *self.0.shared.info.lock() == Info::Withheld {
            // It may be a proxy, which passes on only the commands that name a key.
            redis::cmd("EVAL").arg("return redis.call('TIME')").arg(1).arg(name).take()
        } else {
            redis::cmd("TIME")
        }
    }

    /// Adds the commands that check for lost data to a pipeline. With `raise`, they also note that this instance has
    /// written since the last check.
    pub(crate) fn start_loss_check(&self, raise: bool, commands: &mut Vec<Cmd>) -> LossCheck<'_> {
        LossCheck::start(&self.0.shared, raise, commands)
    }

    /// Reports whatever the server has lost since the last check.
    ///
    /// A marker that is gone must be replaced before the loss shows. A full Redis refuses that write, so this then fails,
    /// and the caller cannot take the silence to mean that nothing was lost.
    pub(crate) async fn check_for_loss(&self) -> Result<(), StoreError> {
        let mut commands = Vec::new();
        let check = self.start_loss_check(false, &mut commands);
        let mut replies = self.query_all(commands).await?;
        let out_of_memory = replies
            .refusals()
            .map(|refusal| store_error(self.name(), &refusal))
            .find(|error| error.kind() == StoreErrorKind::OutOfMemory);
        check.finish(&mut replies);
        out_of_memory.map_or(Ok(()), Err)
    }

    /// Makes sure that the loss of all that has been written so far would be noticed, and reports any earlier loss.
    pub(crate) async fn raise_marker(&self) -> Result<(), StoreError> {
        let mut commands = Vec::new();
        let check = self.start_loss_check(true, &mut commands);
        check.finish(&mut self.query_all(commands).await?);
        Ok(())
    }

    /// The reply to `INFO`, if the server gives one.
    #[cfg(feature = "toml")]
    pub(crate) async fn facts(&self) -> Result<Option<Facts>, StoreError> {
        if *self.0.shared.info.lock() != Info::Answered {
            return Ok(None);
        }
        self.query(&redis::cmd("INFO")).await.map(|text| Some(Facts(text)))
    }
}
