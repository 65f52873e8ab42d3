//! Where connections come from: we make our own, or borrow from the application's pool.

use std::{fmt, time::Duration};

use deadpool_redis::{Pool, PoolError};
use futures_util::{FutureExt, future::BoxFuture};
use redis::aio::MultiplexedConnection;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::endpoint::{CONNECT_TIMEOUT, Endpoint};
use crate::{
    model::{StoreError, StoreErrorKind},
    store::redis::failure::{store_error, timed_out},
};

pub(crate) enum Connector {
    Own(Endpoint),
    Lent(Pool),
}

impl Connector {
    /// The future is boxed because its type is very deep. Inside an application's own futures, it could otherwise pass
    /// the compiler's recursion limit.
    pub(crate) fn connect(&self) -> BoxFuture<'_, Result<Connection, StoreError>> {
        Box::pin(self.open_or_borrow())
    }

    async fn open_or_borrow(&self) -> Result<Connection, StoreError> {
        let pool = match self {
            Self::Own(endpoint) => {
                return Ok(Connection { client: endpoint.connect().await?, borrowed: None });
            }
            Self::Lent(pool) => pool,
        };
        let name = self.to_string();
        match tokio::time::timeout(CONNECT_TIMEOUT, pool.get()).await {
            Ok(Ok(borrowed)) => {
                let mut client = borrowed.clone();
                // The driver keeps the deadlines. The client's own would take a stall for a broken connection.
                client.set_response_timeout(Duration::from_secs(86_400));
                Ok(Connection { client, borrowed: Some(borrowed) })
            }
            Err(_) | Ok(Err(PoolError::Timeout(_))) => Err(timed_out(&name)),
            Ok(Err(PoolError::Backend(error))) if error.is_timeout() => Err(timed_out(&name)),
            Ok(Err(PoolError::Backend(error))) => Err(store_error(&name, &error)),
            Ok(Err(error)) => Err(StoreError::new(StoreErrorKind::Connection, format!("{name}: {error}"))),
        }
    }

    /// Whether the application is using every connection, so that connecting waits for it and not for Redis.
    pub(crate) fn is_exhausted(&self) -> bool {
        let Self::Lent(pool) = self else { return false };
        let status = pool.status();
        status.size - status.available + status.waiting >= status.max_size
    }

    /// Forgets a pool's idle connections. Those to a demoted primary pass the pool's health check, so
    /// they would otherwise be tried one by one.
    pub(crate) fn evict_idle(&self) {
        if let Self::Lent(pool) = self {
            pool.retain(|_, _| false);
        }
    }
}

/// The server's name in logs and metrics.
impl fmt::Display for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(endpoint) => endpoint.fmt(f),
            Self::Lent(_) => f.write_str("the application's pool"),
        }
    }
}

/// Dropping a borrowed connection takes it out of its pool, because it may hang or lead to a replica.
pub(crate) struct Connection {
    pub(crate) client: MultiplexedConnection,
    borrowed: Option<deadpool_redis::Connection>,
}

impl Connection {
    pub(crate) fn is_borrowed(&self) -> bool {
        self.borrowed.is_some()
    }

    /// Ends the use of a connection that is in good order.
    pub(crate) fn give_back(mut self) {
        self.borrowed = None;
    }

    /// Whether the server has hung up. Finding that out from a real call would lose its jobs, as
    /// they might have run.
    pub(crate) async fn is_closed(&mut self) -> bool {
        // This lets the client's task see what has happened on the socket. With worker threads, one of them
        // has been watching it all along.
        if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
            tokio::task::yield_now().await;
        }
        // The client cannot be asked, but once it is closed it refuses a command at once. While it is
        // open it discards this one unsent, because nobody waits for the reply.
        let ping = redis::cmd("PING");
        self.client.send_packed_command(&ping).now_or_never().is_some_and(|sent| sent.is_err())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(borrowed) = self.borrowed.take() {
            drop(deadpool_redis::Connection::take(borrowed));
        }
    }
}
