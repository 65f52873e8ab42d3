//! How many clients can be served at once without running out of files.

use std::{num::NonZero, sync::Arc, thread::available_parallelism};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_weir::internal;

/// With the last descriptor gone, the gateway could reach neither its upstream, nor Redis, nor its own file.
#[derive(Clone)]
pub(crate) struct Capacity(Arc<Semaphore>);

impl Capacity {
    /// Raises the limit on open files as far as it may be, and leaves each client a second file for the upstream.
    pub(crate) fn from_file_limit() -> Self {
        let files = rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024).min(1 << 20) as usize;
        let reserve = 48 + 4 * available_parallelism().map_or(1, NonZero::get);
        Self::of((files.saturating_sub(reserve) / 2).max(8))
    }

    pub(crate) fn of(clients: usize) -> Self {
        Self(Arc::new(Semaphore::new(clients)))
    }

    /// Waits until there is room for one more client.
    pub(crate) async fn room(&self) -> Option<OwnedSemaphorePermit> {
        static WARNING: internal::LogInterval = internal::LogInterval::of(std::time::Duration::from_secs(1));
        if self.is_full() && WARNING.is_due() {
            tracing::warn!("the limit on open files allows no more clients, so new ones wait; raise it");
        }
        self.0.clone().acquire_owned().await.ok()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.available_permits() == 0
    }
}
