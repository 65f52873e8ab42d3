//! What Cluster and Sentinel share: a map of servers that a background task keeps current.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{FromRedisValue, Pipeline, aio::MultiplexedConnection};
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use super::{
    background::Background,
    breaker::Breaker,
    connection::CONNECT_TIMEOUT,
    endpoint::Endpoint,
    failure::{expired, store_error},
};
use crate::error::{ConfigError, StoreError, StoreErrorKind};

/// How often the topology is read while it may be changing.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Discovered<T> {
    current: watch::Sender<Option<Arc<T>>>,
    last_error: Mutex<StoreError>,
    /// Spares requests the wait, if nothing has ever been found.
    breaker: Breaker,
    watcher: Background,
}

impl<T> Discovered<T> {
    pub(super) fn new(name: String) -> Self {
        Self {
            current: watch::Sender::new(None),
            last_error: Mutex::new(expired(&name, true)),
            breaker: Breaker::new(name),
            watcher: Background::default(),
        }
    }

    /// The latest map. Starts `watcher` unless it is running.
    pub(super) async fn get<F>(
        &self,
        deadline: Instant,
        watcher: impl FnOnce() -> F,
    ) -> Result<Arc<T>, StoreError>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let watching = self.watcher.ensure(watcher);
        if let Some(current) = self.current() {
            return Ok(current);
        }
        watching?;
        self.breaker.admit()?;
        if tokio::runtime::Handle::try_current().is_ok() {
            let mut changes = self.current.subscribe();
            let _ = timeout_at(deadline, changes.wait_for(Option::is_some)).await;
        }
        self.current().ok_or_else(|| {
            let error = self.last_error.lock().clone();
            self.breaker.failure(&error);
            error
        })
    }

    pub(super) fn current(&self) -> Option<Arc<T>> {
        self.current.borrow().clone()
    }

    pub(super) fn set(&self, map: T) {
        self.current.send_replace(Some(Arc::new(map)));
        self.breaker.close();
    }

    pub(super) fn failed(&self, error: StoreError) {
        tracing::debug!(%error, "could not read the Redis topology");
        *self.last_error.lock() = error;
    }
}

impl<T> Drop for Discovered<T> {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

/// Asks `endpoint`, over `held` if that has a connection, and keeps the connection if it answers.
pub(super) async fn ask<T: FromRedisValue>(
    endpoint: &Endpoint,
    held: &mut Option<MultiplexedConnection>,
    question: &Pipeline,
) -> Result<T, StoreError> {
    let exchange = async {
        let mut connection = match held.take() {
            Some(connection) => connection,
            None => {
                endpoint.prepare();
                let client = redis::Client::open(endpoint.0.clone())?;
                client.get_multiplexed_async_connection_with_config(&Endpoint::client_config()).await?
            }
        };
        let answer = question.query_async(&mut connection).await?;
        *held = Some(connection);
        Ok(answer)
    };
    match timeout(CONNECT_TIMEOUT, exchange).await {
        Ok(result) => result.map_err(|error| store_error(&endpoint.to_string(), &error)),
        Err(_) => Err(expired(&endpoint.to_string(), true)),
    }
}

pub(super) fn unusable(error: ConfigError) -> StoreError {
    StoreError::new(StoreErrorKind::Connection, error.to_string())
}
