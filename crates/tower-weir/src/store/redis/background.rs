//! A task that runs on the runtime of whoever needs it first, and starts again if that runtime ends.

use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    task::JoinHandle,
};

use crate::model::{StoreError, StoreErrorKind};

#[derive(Default)]
pub(crate) struct Background(Mutex<Option<(JoinHandle<()>, runtime::Id)>>);

/// Where the task runs, as one caller sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Host {
    /// On the caller's own runtime, so it runs whenever the caller does.
    CallersRuntime,
    /// On another runtime, which may stand still.
    OtherRuntime,
    /// The caller is outside any runtime, so it can neither time the task nor take it over.
    Unknown,
}

impl Background {
    /// Starts `task` unless it is running.
    pub(crate) fn ensure<F>(&self, task: impl FnOnce() -> F) -> Result<Host, StoreError>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let here = Handle::try_current();
        let mut running = self.0.lock();
        match (&*running, here) {
            (Some((task, host)), here) if !task.is_finished() => Ok(match here {
                Ok(here) if here.id() == *host => Host::CallersRuntime,
                Ok(_) => Host::OtherRuntime,
                Err(_) => Host::Unknown,
            }),
            (_, Ok(here)) => {
                *running = Some((here.spawn(task()), here.id()));
                Ok(Host::CallersRuntime)
            }
            (_, Err(_)) => Err(StoreError::new(
                StoreErrorKind::Connection,
                "the Redis store needs a tokio runtime; call the limiter from within one",
            )),
        }
    }

    /// Replaces the task with a new one on the caller's runtime, unless it is there already.
    pub(super) fn take_over<F>(&self, task: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Ok(here) = Handle::try_current() {
            self.move_to(&here, task);
        }
    }

    /// Replaces the task with a new one on this `runtime`, unless it is running there already.
    pub(crate) fn move_to<F>(&self, runtime: &Handle, task: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut running = self.0.lock();
        if running.as_ref().is_some_and(|(task, host)| *host == runtime.id() && !task.is_finished()) {
            return;
        }
        if let Some((stalled, _)) = running.replace((runtime.spawn(task()), runtime.id())) {
            stalled.abort();
        }
    }

    pub(crate) fn abort(&self) {
        if let Some((task, _)) = self.0.lock().take() {
            task.abort();
        }
    }
}
