//! A task that starts when there is a runtime, and again if that runtime goes away.

use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    task::JoinHandle,
};

use crate::error::{StoreError, StoreErrorKind};

#[derive(Default)]
pub(super) struct Background(Mutex<Option<(JoinHandle<()>, runtime::Id)>>);

impl Background {
    /// Starts `task` unless it is running, and says whether it runs on the caller's runtime.
    pub(super) fn ensure<F>(&self, task: impl FnOnce() -> F) -> Result<bool, StoreError>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let here = Handle::try_current();
        let mut running = self.0.lock();
        match (&*running, here) {
            (Some((task, host)), here) if !task.is_finished() => {
                Ok(here.is_ok_and(|here| here.id() == *host))
            }
            (_, Ok(here)) => {
                *running = Some((here.spawn(task()), here.id()));
                Ok(true)
            }
            (_, Err(_)) => Err(StoreError::new(
                StoreErrorKind::Connection,
                "the Redis store needs a tokio runtime; call the limiter from within one",
            )),
        }
    }

    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn abort(&self) {
        if let Some((task, _)) = self.0.lock().take() {
            task.abort();
        }
    }
}
