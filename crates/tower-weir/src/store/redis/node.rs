//! The handle on one Redis server.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::{
    background::Background,
    connection::Source,
    driver::{self, Shared},
    failure::{Failure, abandoned, expired, stalled},
    job::{Job, Request},
    settings::Settings,
};
use crate::store::Answer;

pub(super) struct Node {
    shared: Arc<Shared>,
    driver: Background,
}

impl Node {
    pub(super) fn new(source: Source, settings: Arc<Settings>) -> Self {
        Self { shared: Arc::new(Shared::new(source, settings)), driver: Background::default() }
    }

    pub(super) async fn run(&self, request: Request) -> Result<Answer, Failure> {
        let (shared, deadline) = (&self.shared, request.deadline);
        let name = &shared.server.source.name;
        let driven_here = self.driver.ensure(|| driver::drive(shared.clone()))?;
        shared.breaker.admit()?;

        let (job, answer) = Job::new(request);
        let pushed = shared.queue.lock().push(job, shared.server.settings.queue_capacity);
        if pushed.ok_or_else(|| expired(name, false))? {
            shared.wake.notify_one();
        }

        // The driver keeps the deadline, which spares each request a timer. But another runtime
        // may be stalled, or not running at all.
        let answer = if driven_here || Handle::try_current().is_err() {
            answer.await
        } else {
            let patience = deadline + std::time::Duration::from_millis(25);
            Box::pin(tokio::time::timeout_at(patience, answer)).await.map_err(|_| stalled())?
        };
        answer.map_err(|_| abandoned())?
    }

    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn is_down(&self) -> bool {
        self.shared.breaker.is_open()
    }

    /// `key` must be in a slot that this server owns.
    #[cfg(feature = "cluster")]
    pub(super) fn probe_with(&self, key: crate::key::Key) {
        *self.shared.probe.lock() = key;
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.queue.lock().closed = true;
        self.shared.wake.notify_one();
    }
}
