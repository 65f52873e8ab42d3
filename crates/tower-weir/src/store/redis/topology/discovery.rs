//! What Cluster and Sentinel share: a map of servers that a background task keeps current.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{FromRedisValue, Pipeline, aio::MultiplexedConnection};
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    model::StoreError,
    observe::LogInterval,
    store::redis::{
        background::{Background, Host},
        connect::{CONNECT_TIMEOUT, Endpoint},
        driver::{Breaker, ServerHealth, Silence},
        failure::{Failure, store_error, timed_out},
        options::Options,
    },
};

/// How often the topology is read while it may be changing.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Discovered<T> {
    name: String,
    current: watch::Sender<Option<Arc<T>>>,
    last_error: Mutex<Option<StoreError>>,
    /// Spares requests the wait, while nothing has ever been found.
    breaker: Breaker,
    watcher: Background,
    warning: LogInterval,
}

impl<T> Discovered<T> {
    pub(crate) fn new(name: String) -> Self {
        Self {
            breaker: Breaker::new(name.clone()),
            name,
            current: watch::Sender::new(None),
            last_error: Mutex::new(None),
            watcher: Background::default(),
            warning: LogInterval::new(),
        }
    }

    /// The latest map. Starts `watcher` unless it is running.
    pub(crate) async fn get<F>(
        &self,
        deadline: Instant,
        options: &Options,
        watcher: impl Fn() -> F,
    ) -> Result<Arc<T>, Failure>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let host = self.watcher.ensure(&watcher);
        if let Some(current) = self.current() {
            return Ok(current);
        }
        if host.map_err(Failure::NotRun)? == Host::OtherRuntime {
            // That runtime may stand still, and nothing that it has done so far is lost.
            self.watcher.take_over(watcher);
        }
        self.breaker.admit().map_err(Failure::NotRun)?;
        self.first_map(deadline, options).await.map_err(|error| {
            self.breaker.failure(&error);
            Failure::NotRun(error)
        })
    }

    async fn first_map(&self, deadline: Instant, options: &Options) -> Result<Arc<T>, StoreError> {
        let mut silence = Silence::new(options.timeout, Instant::now());
        let mut changes = self.current.subscribe();
        while Instant::now() < deadline && tokio::runtime::Handle::try_current().is_ok() {
            let _ = timeout_at(silence.next_check().min(deadline), changes.changed()).await;
            if let Some(current) = self.current() {
                return Ok(current);
            }
            silence.check(Instant::now());
        }
        Err(self.last_error.lock().clone().unwrap_or_else(|| silence.blame(&self.name)))
    }

    /// Moves the watcher to the caller's runtime if a driver had to move, as they usually share one.
    pub(super) fn follow_driver<A, F>(&self, result: &Result<A, Failure>, watcher: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Err(Failure::DriverStalled(_)) = result {
            self.watcher.take_over(watcher);
        }
    }

    pub(crate) fn current(&self) -> Option<Arc<T>> {
        self.current.borrow().clone()
    }

    pub(crate) fn health(&self) -> ServerHealth {
        self.breaker.health()
    }

    pub(crate) fn set(&self, map: T) {
        self.current.send_replace(Some(Arc::new(map)));
        self.breaker.close();
    }

    pub(crate) fn failed(&self, error: StoreError) {
        if self.warning.is_due() {
            tracing::warn!(%error, "cannot ask a server for the Redis topology");
        }
        *self.last_error.lock() = Some(error);
    }
}

impl<T> Drop for Discovered<T> {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

/// Asks `endpoint`, over `held` if that has a connection, and keeps the connection if it answers.
pub(crate) async fn ask<T: FromRedisValue>(
    endpoint: &Endpoint,
    held: &mut Option<MultiplexedConnection>,
    question: &Pipeline,
) -> Result<T, StoreError> {
    let mut connection = match held.take() {
        Some(connection) => connection,
        None => endpoint.connect().await?,
    };
    let name = endpoint.to_string();
    let answer = timeout(CONNECT_TIMEOUT, question.query_async(&mut connection)).await;
    let answer = answer.map_err(|_| timed_out(&name))?.map_err(|error| store_error(&name, &error))?;
    *held = Some(connection);
    Ok(answer)
}
