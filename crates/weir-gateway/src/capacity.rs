//! How many connections can be open at once without running out of files.

use std::{num::NonZero, sync::Arc, thread::available_parallelism, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_weir::internal::LogInterval;

/// With the last descriptor gone, the gateway could reach neither its upstream, nor Redis, nor its own file.
#[derive(Clone)]
pub(crate) struct Capacity {
    free: Arc<Semaphore>,
    size: usize,
}

/// The place of one connection. It must be kept for as long as the socket is.
pub(crate) type Room = Option<OwnedSemaphorePermit>;

impl Capacity {
    /// Raises the limit on open files as far as it may be. Gives half to the clients, and half to the upstream.
    pub(crate) fn from_file_limit() -> [Self; 2] {
        let files = rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024).min(1 << 20) as usize;
        let reserve = 48 + 4 * available_parallelism().map_or(1, NonZero::get);
        [(); 2].map(|()| Self::of((files.saturating_sub(reserve) / 2).max(8)))
    }

    pub(crate) fn of(size: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    /// Waits until there is room for one more.
    pub(crate) async fn room(&self) -> Room {
        static WARNING: LogInterval = LogInterval::of(Duration::from_secs(1));
        if self.is_full() && WARNING.is_due() {
            tracing::warn!("the limit on open files allows no more connections, so new ones wait; raise it");
        }
        self.free.clone().acquire_owned().await.ok()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.free.available_permits() == 0
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.free.available_permits() < self.size / 2
    }
}
