//! One primary, for the commands that are not about a counter.

use std::sync::Arc;

use redis::{Cmd, FromRedisValue};

use super::{
    connect::facts::{Facts, Info},
    driver::Server,
    failure::Failure,
};
use crate::model::{Key, StoreError};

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
    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        self.0.query(command, false).await.map_err(Failure::into_error)
    }

    /// The reply to `INFO`, unless the server has not been used yet or withholds that.
    pub(crate) async fn facts(&self) -> Result<Option<Facts>, StoreError> {
        if *self.0.shared.info.lock() != Info::Answered {
            return Ok(None);
        }
        self.query(&redis::cmd("INFO")).await.map(|text| Some(Facts(text)))
    }
}
