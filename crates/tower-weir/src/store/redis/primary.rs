//! One primary, for the commands that are not about a counter.

use std::sync::Arc;

use redis::{Cmd, FromRedisValue, Value};

#[cfg(feature = "toml")]
use super::connect::facts::Facts;
use super::{
    connect::{Connector, facts::Info},
    driver::Server,
    failure::Failure,
};
use crate::model::{Clock, Key, StoreError, identity};

pub(crate) struct Primary(pub(super) Arc<Server>);

impl Primary {
    pub(crate) fn name(&self) -> &str {
        &self.0.shared.name
    }

    /// A key that it holds.
    pub(crate) fn key(&self) -> Key {
        self.0.shared.probe_key.lock().clone()
    }

    /// Whether its connections come from the application's pool.
    pub(crate) fn borrows_connections(&self) -> bool {
        matches!(*self.0.connector, Connector::Lent(_))
    }

    /// The command must be safe to send twice.
    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        self.0.query(command, false).await.map_err(Failure::into_error)
    }

    /// Sends the commands in one pipeline. Each must be safe to send twice. It fails if the server is unavailable, and
    /// not if it refuses one of them.
    pub(crate) async fn query_all(&self, commands: Vec<Cmd>) -> Result<Replies, StoreError> {
        let replies = self.0.query_all(commands).await.map_err(Failure::into_error)?;
        Ok(Replies(replies.into_iter()))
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

    /// Whether the server has been used, and has not withheld `INFO`.
    pub(crate) fn answers_info(&self) -> bool {
        *self.0.shared.info.lock() == Info::Answered
    }

    /// The reply to `INFO`, if the server gives one.
    #[cfg(feature = "toml")]
    pub(crate) async fn facts(&self) -> Result<Option<Facts>, StoreError> {
        if !self.answers_info() {
            return Ok(None);
        }
        self.query(&redis::cmd("INFO")).await.map(|text| Some(Facts(text)))
    }
}

/// The replies to a pipeline, which are taken in the order of their commands.
pub(crate) struct Replies(std::vec::IntoIter<Value>);

impl Replies {
    /// The next reply, unless its command was refused.
    pub(crate) fn take<T: FromRedisValue>(&mut self) -> Option<T> {
        redis::from_redis_value(self.0.next()?.extract_error().ok()?).ok()
    }

    /// The time that the script would count by.
    pub(crate) fn take_time_ms(&mut self, clock: &Clock) -> Option<u64> {
        if clock.supplied_ms().is_some() {
            return self.take::<bool>().map(|_| clock.wall_ms());
        }
        let (seconds, micros): (u32, u32) = self.take()?;
        Some(u64::from(seconds) * 1000 + u64::from(micros) / 1000)
    }
}
