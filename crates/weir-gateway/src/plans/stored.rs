//! Keeps the rates of each customer's plan in Redis. The commands have no credential to ask the seller's service with.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tower_weir::{Key, Limit, Limiter, StoreError, internal};

const NOTE: &str = "plan";
const BATCH_SIZE: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A rate that does not fit is stored with the customer's next lookup.
const MAX_PENDING: usize = 100_000;

/// The rate of the `key`'s plan, if the key has been looked up. It is empty if the file's rate applies.
pub(crate) async fn stored_rate(
    limiter: &Limiter,
    limit: &Limit,
    key: &Key,
) -> Result<Option<String>, StoreError> {
    internal::read_note(limiter, NOTE, limit, key).await
}

/// Writes rates in the background, so that no request waits for it. It keeps them through an outage.
pub(super) struct PlanWriter {
    limiter: Limiter,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// The latest rate for each limit's name and stored key.
    pending: BTreeMap<(String, String), Rate>,
    is_being_written: bool,
}

struct Rate {
    limit: Limit,
    key: Key,
    text: String,
}

impl PlanWriter {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self { limiter, queue: Mutex::default() }
    }

    pub(super) fn store(self: &Arc<Self>, limit: &Limit, key: Key, rate: Option<&String>) {
        let mut queue = self.queue.lock();
        if queue.pending.len() < MAX_PENDING {
            let name = (limit.name().to_owned(), key.to_string());
            queue
                .pending
                .insert(name, Rate { limit: limit.clone(), key, text: rate.cloned().unwrap_or_default() });
        }
        if !std::mem::replace(&mut queue.is_being_written, true) {
            tokio::spawn(self.clone().write_all());
        }
    }

    async fn write_all(self: Arc<Self>) {
        while let Some(batch) = self.take_batch() {
            let results = join_all(batch.iter().map(|(_, rate)| self.write(rate))).await;
            let has_failed = results.iter().any(Result::is_err);
            for ((name, rate), _) in batch.into_iter().zip(results).filter(|(_, result)| result.is_err()) {
                // A newer rate may have come meanwhile.
                self.queue.lock().pending.entry(name).or_insert(rate);
            }
            if has_failed {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }

    fn take_batch(&self) -> Option<Vec<((String, String), Rate)>> {
        let mut queue = self.queue.lock();
        let batch = Vec::from_iter(std::iter::from_fn(|| queue.pending.pop_first()).take(BATCH_SIZE));
        queue.is_being_written = !batch.is_empty();
        queue.is_being_written.then_some(batch)
    }

    async fn write(&self, Rate { limit, key, text }: &Rate) -> Result<(), StoreError> {
        if stored_rate(&self.limiter, limit, key).await?.as_ref() == Some(text) {
            return Ok(());
        }
        internal::write_note(&self.limiter, NOTE, limit, key, text).await
    }
}
