//! Commands other than the script, on a connection of their own. If an ACL or a proxy refuses one, that cannot
//! disturb the limits. Every command that goes here must be safe to send twice.

use std::time::Duration;

use redis::{Cmd, ErrorKind, FromRedisValue, Pipeline, RedisError, Value, aio::MultiplexedConnection};
use tokio::time::timeout;

use super::shared::Shared;
use crate::store::redis::{
    connect::Connector,
    failure::{Failure, is_passing, overloaded, timed_out},
};

const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// `is_asking` is for a Cluster node that a key has moved to ahead of its slot.
pub(super) async fn query<T: FromRedisValue>(
    shared: &Shared,
    connector: &Connector,
    command: &Cmd,
    is_asking: bool,
) -> Result<T, Failure> {
    let mut pipeline = Pipeline::new();
    if is_asking {
        pipeline.cmd("ASKING");
    }
    pipeline.add_command(command.clone());
    let reply = query_all(shared, connector, &pipeline).await?.pop().unwrap_or_default();
    let value = reply.extract_error().and_then(|reply| Ok(redis::from_redis_value(reply)?));
    value.map_err(|error| Failure::from_reply(&shared.name, &error, false))
}

/// A command that the server refuses has the error as its reply, unless the server would have refused any command.
pub(super) async fn query_all(
    shared: &Shared,
    connector: &Connector,
    pipeline: &Pipeline,
) -> Result<Vec<Value>, Failure> {
    if let Some(error) = shared.breaker.outage() {
        return Err(Failure::NotRun(error));
    }
    let failure = |error: &RedisError| Failure::from_reply(&shared.name, error, false);
    let send = async |client: &mut MultiplexedConnection| {
        let sending = client.send_packed_commands(pipeline, 0, pipeline.len());
        let replies = timeout(shared.options.timeout.max(MIN_TIMEOUT), sending).await;
        // A new connection may lead to a new primary, or log in again.
        if !matches!(&replies, Ok(Ok(replies)) if refusals(replies).next().is_none()) {
            *shared.side_connection.lock() = None;
        }
        replies.map_err(|_| Failure::MayHaveRun(timed_out(&shared.name)))
    };
    let unless_unavailable = |replies: Vec<Value>| {
        // Behind a proxy, one shard can be down while the others answer.
        let mut passing = Vec::from_iter(refusals(&replies).filter(is_passing));
        match passing.pop() {
            Some(error) if passing.len() + 1 == replies.len() => Err(failure(&error)),
            _ => Ok(replies),
        }
    };

    let known = shared.side_connection.lock().clone();
    if let Some(mut client) = known {
        match send(&mut client).await? {
            // The server may have closed it long ago.
            Err(error) if error.kind() == ErrorKind::Io => {}
            replies => return unless_unavailable(replies.map_err(|error| failure(&error))?),
        }
    }
    if connector.is_exhausted() {
        return Err(Failure::NotRun(overloaded(&shared.name)));
    }
    let mut connection = connector.connect().await.map_err(Failure::NotRun)?;
    if !connection.is_borrowed() {
        *shared.side_connection.lock() = Some(connection.client.clone());
    }
    let replies = send(&mut connection.client).await?.map_err(|error| failure(&error))?;
    if refusals(&replies).next().is_none() {
        connection.give_back();
    }
    unless_unavailable(replies)
}

/// The errors among the replies. A redirection is left out, as it says nothing against the connection.
fn refusals(replies: &[Value]) -> impl Iterator<Item = RedisError> {
    let errors = replies.iter().filter_map(|reply| match reply {
        Value::ServerError(error) => Some(RedisError::from(error.clone())),
        _ => None,
    });
    errors.filter(|error| error.redirect_node().is_none())
}
