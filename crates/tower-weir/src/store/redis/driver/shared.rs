//! What a driver shares with its callers. It outlives the driver, which can be replaced.

use std::{sync::Arc, task::Context};

use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use super::{breaker::Breaker, job::Queued, queue::Queue};
use crate::{
    model::{Key, StoreError},
    store::redis::{background::Host, connect::facts::Info, failure::overloaded, options::Options},
};

type KeyFilter = Arc<dyn Fn(&Key) -> bool + Send + Sync>;

pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) breaker: Breaker,
    /// A key that this server holds, for probes to write under.
    pub(crate) probe_key: Mutex<Key>,
    /// Whether a key is on this server. Only a Cluster knows of keys that are not.
    pub(crate) holds: Mutex<KeyFilter>,
    pub(crate) info: Mutex<Info>,
    pub(super) options: Arc<Options>,
    pub(super) queue: Mutex<Queue>,
    /// The connection for commands other than the script, once there is one.
    pub(super) side_connection: Mutex<Option<MultiplexedConnection>>,
}

impl Shared {
    pub(crate) fn new(name: String, options: Arc<Options>) -> Self {
        Self {
            breaker: Breaker::new(name.clone()),
            name,
            probe_key: Mutex::new(Key::global()),
            holds: Mutex::new(Arc::new(|_| true)),
            info: Mutex::new(Info::Unasked),
            options,
            queue: Mutex::default(),
            side_connection: Mutex::default(),
        }
    }

    /// Queues a job, unless the server is down or the queue is full.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        queued: Queued,
        host: Host,
        now: impl FnOnce() -> Instant,
    ) -> Result<(), StoreError> {
        self.breaker.admit()?;
        let mut queue = self.queue.lock();
        if !queue.has_room_for(&queued.job, self.options.queue_capacity) {
            return Err(overloaded(&self.name));
        }
        let Some(driver) = queue.push(queued, now) else { return Ok(()) };
        // A lone job is sent from here. A hop to the driver's task would make tokio rouse a second thread.
        let is_lone = std::mem::take(&mut queue.is_quiet) && host == Host::CallersRuntime;
        let task = is_lone.then(|| queue.task.upgrade()).flatten();
        drop(queue);
        match task.as_ref().and_then(|task| task.try_lock()) {
            Some(mut task) => _ = task.poll_unpin(&mut Context::from_waker(&driver)),
            None => driver.wake(),
        }
        Ok(())
    }

    /// Wakes the driver, and gives how many turns it has taken. That rises if its runtime is running.
    pub(crate) fn poke_driver(&self) -> u64 {
        let mut queue = self.queue.lock();
        let driver = queue.driver.take();
        let turns = queue.turns;
        drop(queue);
        if let Some(driver) = driver {
            driver.wake();
        }
        turns
    }

    /// Lets the driver end, once it has answered the jobs that it has.
    pub(crate) fn close(&self) {
        self.queue.lock().closed = true;
        self.poke_driver();
    }
}
