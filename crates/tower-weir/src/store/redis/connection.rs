//! Connections, checked out of a deadpool pool.

use std::{sync::Arc, time::Duration};

use deadpool_redis::{Connection, Manager, Pool, PoolError};
use futures_util::FutureExt;
use redis::aio::MultiplexedConnection;

use super::{
    endpoint::Endpoint,
    failure::{expired, store_error},
    settings::Settings,
};
use crate::error::{ConfigError, StoreError, StoreErrorKind};

/// Far longer than a request's deadline, so that a slow handshake still gets done.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// An attempt that hangs this long gets company, as its packets may be going nowhere.
pub(super) const ATTEMPT_INTERVAL: Duration = Duration::from_secs(1);

/// Where one server's connections come from.
pub(super) struct Source {
    pub(super) name: String,
    pool: Pool,
    /// `None` if the pool is the application's.
    endpoint: Option<Endpoint>,
}

impl Source {
    pub(super) fn own(endpoint: &Endpoint) -> Result<Self, ConfigError> {
        let invalid =
            |error: &dyn std::error::Error| ConfigError::new(format!("Redis at {endpoint}: {error}"));
        let manager = Manager::new_with_config(endpoint.0.clone(), Endpoint::client_config())
            .map_err(|e| invalid(&e))?;
        // Room for the connection in use and for overlapping attempts to replace it.
        let pool = Pool::builder(manager).max_size(16).build().map_err(|e| invalid(&e))?;
        Ok(Self { name: endpoint.to_string(), pool, endpoint: Some(endpoint.clone()) })
    }

    pub(super) fn lent(pool: Pool) -> Self {
        Self { name: "the application's pool".to_owned(), pool, endpoint: None }
    }

    /// Whether a connection goes back after each batch. Our own is held until it fails, as every
    /// checkout costs a round trip.
    pub(super) fn is_lent(&self) -> bool {
        self.endpoint.is_none()
    }

    /// A demoted primary passes the pool's health check, so its connections would be tried one by one.
    pub(super) fn evict_idle(&self) {
        self.pool.retain(|_, _| false);
    }

    pub(super) async fn check_out(&self) -> Result<Link, StoreError> {
        self.endpoint.iter().for_each(Endpoint::prepare);
        match tokio::time::timeout(CONNECT_TIMEOUT, self.pool.get()).await {
            Ok(Ok(pooled)) => Ok(Link { connection: pooled.clone(), pooled: Some(pooled) }),
            Ok(Err(PoolError::Backend(error))) => Err(store_error(&self.name, &error)),
            Ok(Err(error)) => {
                Err(StoreError::new(StoreErrorKind::Connection, format!("{}: {error}", self.name)))
            }
            Err(_) => Err(expired(&self.name, true)),
        }
    }
}

/// A checked-out connection. Dropping it evicts it, because it may be hung or lead to a replica.
pub(super) struct Link {
    pub(super) connection: MultiplexedConnection,
    pooled: Option<Connection>,
}

impl Link {
    /// A handle on the same connection that leaves its fate to `self`.
    pub(super) fn share(&self) -> Self {
        Self { connection: self.connection.clone(), pooled: None }
    }

    pub(super) fn give_back(mut self) {
        self.pooled = None;
    }

    /// Whether the server has hung up. The client has no way to ask, but refuses to queue a
    /// command then. Finding out from a real call would lose its requests, which might have run.
    pub(super) async fn is_closed(&mut self) -> bool {
        // Let the client see what the socket has to say.
        tokio::task::yield_now().await;
        let mut ping = redis::cmd("PING");
        let queued = self.connection.send_packed_command(ping.set_no_response(true));
        // It waits only if the client's queue is full, and then it would wait with no deadline.
        queued.now_or_never().is_some_and(|queued| queued.is_err())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        drop(self.pooled.take().map(Connection::take));
    }
}

/// Warns once if the server may evict limiter keys. Says nothing if it does not let us see.
pub(super) async fn check_eviction(mut link: Link, server: String, settings: Arc<Settings>) {
    let mut command = redis::cmd("INFO");
    let info = command.arg("memory").query_async::<String>(&mut link.connection);
    let Ok(Ok(info)) = tokio::time::timeout(CONNECT_TIMEOUT, info).await else { return };
    let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name));
    if let (Some(limit), Some(policy)) = (field("maxmemory:"), field("maxmemory_policy:"))
        && limit != "0"
        && policy != "noeviction"
    {
        settings.eviction_warning.call_once(|| {
            tracing::warn!(
                %server,
                policy,
                "Redis may evict limiter keys, which resets their quotas early; set maxmemory-policy to noeviction"
            );
        });
    }
}
