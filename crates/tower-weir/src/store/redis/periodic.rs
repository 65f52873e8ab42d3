//! A task that runs for as long as its limiter does, beside the drivers.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    task::JoinHandle,
};

use super::store::RedisStore;

/// A limiter can be made outside a runtime, and its runtime can end or stand still. So requests make sure that the
/// task runs, at the cost of two loads, and it follows the drivers when they move to another runtime.
#[derive(Default)]
pub(crate) struct Periodic {
    task: Mutex<Option<(JoinHandle<()>, runtime::Id)>>,
    alive: Arc<AtomicUsize>,
    /// How many drivers had started when the task was last looked at.
    driver_starts: AtomicU64,
}

impl Periodic {
    #[inline]
    pub(crate) fn ensure<F: Future<Output = ()> + Send + 'static>(
        &self,
        store: &RedisStore,
        task: impl FnOnce() -> F,
    ) {
        if self.alive.load(Relaxed) == 0 || self.driver_starts.load(Relaxed) != store.driver_starts() {
            self.start(store, task);
        }
    }

    #[cold]
    fn start<F: Future<Output = ()> + Send + 'static>(&self, store: &RedisStore, task: impl FnOnce() -> F) {
        struct Alive(Arc<AtomicUsize>);

        impl Drop for Alive {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }

        let mut running = self.task.lock();
        let starts = store.driver_starts();
        let has_moved = self.driver_starts.swap(starts, Relaxed) != starts;
        let Some(runtime) = store.runtime().filter(|_| has_moved).or_else(|| Handle::try_current().ok())
        else {
            return;
        };
        if running.as_ref().is_some_and(|(task, host)| !task.is_finished() && *host == runtime.id()) {
            return;
        }
        self.alive.fetch_add(1, Relaxed);
        let alive = Alive(self.alive.clone());
        let task = task();
        let task = runtime.spawn(async move {
            let _alive = alive;
            task.await;
        });
        if let Some((old, _)) = running.replace((task, runtime.id())) {
            old.abort();
        }
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        if let Some((task, _)) = self.task.get_mut() {
            task.abort();
        }
    }
}
