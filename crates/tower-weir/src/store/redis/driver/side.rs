//! Commands other than the script, on a connection of their own. If an ACL or a proxy refuses one, that cannot
//! disturb the limits.

use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, ErrorKind, FromRedisValue, RedisResult, aio::MultiplexedConnection};
use tokio::time::timeout;

use super::shared::Shared;
use crate::store::redis::{
    connect::Connector,
    failure::{Failure, overloaded, timed_out},
};

const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

/// Every command that goes here must be safe to send twice.
#[derive(Default)]
pub(super) struct SideConnection(Mutex<Option<MultiplexedConnection>>);

impl SideConnection {
    /// `is_asking` is for a Cluster node that a key has moved to ahead of its slot.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        shared: &Shared,
        connector: &Connector,
        command: &Cmd,
        is_asking: bool,
    ) -> Result<T, Failure> {
        if let Some(error) = shared.breaker.outage() {
            return Err(Failure::NotRun(error));
        }
        let deadline = shared.options.timeout.max(LEAST_TIMEOUT);
        let send = async |client: &mut MultiplexedConnection| {
            let reply = timeout(deadline, run(client, command, is_asking)).await;
            // A new connection may lead to a new primary, or log in again. A redirection says nothing against this one.
            if !reply
                .as_ref()
                .is_ok_and(|reply| reply.as_ref().err().is_none_or(|error| error.redirect_node().is_some()))
            {
                *self.0.lock() = None;
            }
            reply.map_err(|_| Failure::MayHaveRun(timed_out(&shared.name)))
        };
        let failure = |error| Failure::from_reply(&shared.name, &error, 1);

        let known = self.0.lock().clone();
        if let Some(mut client) = known {
            match send(&mut client).await? {
                // The server may have closed it long ago.
                Err(error) if error.kind() == ErrorKind::Io => {}
                reply => return reply.map_err(failure),
            }
        }
        if connector.is_exhausted() {
            return Err(Failure::NotRun(overloaded(&shared.name)));
        }
        let mut connection = connector.connect().await.map_err(Failure::NotRun)?;
        if !connection.is_borrowed() {
            *self.0.lock() = Some(connection.client.clone());
        }
        let value = send(&mut connection.client).await?.map_err(failure)?;
        connection.give_back();
        Ok(value)
    }
}

async fn run<T: FromRedisValue>(
    client: &mut MultiplexedConnection,
    command: &Cmd,
    is_asking: bool,
) -> RedisResult<T> {
    if !is_asking {
        return command.query_async(client).await;
    }
    let mut replies =
        client.send_packed_commands(redis::pipe().cmd("ASKING").add_command(command.clone()), 0, 2).await?;
    Ok(redis::from_redis_value(replies.pop().unwrap_or_default().extract_error()?)?)
}
