//! One primary, for the commands that are not about a counter.

use std::sync::Arc;

use redis::{Cmd, FromRedisValue};

use super::{
    connect::{
        Connector,
        facts::{Facts, Info},
    },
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

    /// The time that the script would count by, if the server answers.
    pub(crate) async fn time_ms(&self, prefix: &str, clock: &Clock) -> Result<u64, StoreError> {
        let name = identity::redis_key_beside(prefix, &self.key(), "marker");
        if clock.supplied_ms().is_some() {
            return self.query::<bool>(redis::cmd("EXISTS").arg(name)).await.map(|_| clock.wall_ms());
        }
        // A proxy passes on only the commands that name a key.
        let may_be_a_proxy = *self.0.shared.info.lock() == Info::Withheld;
        let mut command = redis::cmd(if may_be_a_proxy { "EVAL" } else { "TIME" });
        if may_be_a_proxy {
            command.arg("return redis.call('TIME')").arg(1).arg(name);
        }
        let (seconds, micros): (u32, u32) = self.query(&command).await?;
        Ok(u64::from(seconds) * 1000 + u64::from(micros) / 1000)
    }

    /// The reply to `INFO`, unless the server has not been used yet or withholds that.
    pub(crate) async fn facts(&self) -> Result<Option<Facts>, StoreError> {
        if *self.0.shared.info.lock() != Info::Answered {
            return Ok(None);
        }
        self.query(&redis::cmd("INFO")).await.map(|text| Some(Facts(text)))
    }
}
