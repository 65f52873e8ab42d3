//! The replies to commands other than the script.

use redis::{FromRedisValue, RedisError, Value};

use crate::model::Clock;

/// The replies to a pipeline, which are taken in the order of their commands.
pub(crate) struct Replies(std::vec::IntoIter<Value>);

impl Replies {
    pub(super) fn new(replies: Vec<Value>) -> Self {
        Self(replies.into_iter())
    }

    /// The next reply, unless its command was refused.
    pub(crate) fn take<T: FromRedisValue>(&mut self) -> Option<T> {
        redis::from_redis_value(self.0.next()?.extract_error().ok()?).ok()
    }

    /// The errors among the replies that have not been taken yet.
    pub(super) fn refusals(&self) -> impl Iterator<Item = RedisError> {
        self.0.as_slice().iter().filter_map(|reply| match reply {
            Value::ServerError(error) => Some(error.clone().into()),
            _ => None,
        })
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
