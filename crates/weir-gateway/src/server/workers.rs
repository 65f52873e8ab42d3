//! One single-threaded runtime for each core.
//!
//! A connection stays on its worker, with that worker's connections to the upstream. On a runtime
//! that steals work, a request's tasks and buffers keep crossing cores, and that is slower.

use std::{io, num::NonZero, thread::available_parallelism};

use tokio::runtime::{Builder, Handle, Runtime};

pub(crate) struct Workers(Vec<Runtime>);

impl Workers {
    pub(crate) fn start() -> io::Result<Self> {
        // The current-thread flavour makes a system call whenever another thread wakes a task.
        let start = |_| Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let mut workers = Self(Vec::new());
        for worker in (0..available_parallelism().map_or(1, NonZero::get)).map(start) {
            workers.0.push(worker?);
        }
        Ok(workers)
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.0.iter().map(|runtime| runtime.handle().clone()).collect()
    }
}

/// Does not wait, as a name lookup that hangs must not hold up the exit.
impl Drop for Workers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}
