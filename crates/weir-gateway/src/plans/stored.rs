//! Keeps the rates of each customer's plan in Redis. The commands have no credential to ask the seller's service with.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tower_weir::{Key, Limit, Limiter, Quota, StoreError, internal};

use super::periods::Periods;

const NOTE: &str = "plan";
const BATCH_SIZE: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A rate that does not fit is stored with the customer's next lookup.
const MAX_PENDING: usize = 100_000;

/// What Redis has of a customer's plan under one limit. The first line of its text is the rate, and the others are the periods.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct StoredPlan {
    /// It is empty if the file's rate applies.
    pub(crate) rate: String,
    pub(crate) periods: Periods,
}

impl StoredPlan {
    /// Returns `None` if the key has not been looked up.
    pub(crate) async fn read(
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<Option<Self>, StoreError> {
        let Some(text) = internal::read_note(limiter, NOTE, limit, key).await? else { return Ok(None) };
        let mut lines = text.lines();
        let rate = lines.next().unwrap_or_default().to_owned();
        Ok(Some(Self { rate, periods: Periods::from_lines(lines) }))
    }

    /// Stores the `limit`'s own quota as the plan of a key that has none.
    pub(crate) async fn write_if_missing(
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<(), StoreError> {
        if Self::read(limiter, limit, key).await?.is_some() {
            return Ok(());
        }
        let plan = Self { rate: limit.quota().to_string(), periods: Periods::of(limit.quota()) };
        plan.write(limiter, limit, key).await
    }

    async fn write(&self, limiter: &Limiter, limit: &Limit, key: &Key) -> Result<(), StoreError> {
        let lines = Vec::from_iter(std::iter::once(self.rate.clone()).chain(self.periods.to_lines()));
        internal::write_note(limiter, NOTE, limit, key, &lines.join("\n")).await
    }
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
    /// What the text means under the limit.
    quota: Quota,
    answered_at: SystemTime,
}

impl PlanWriter {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self { limiter, queue: Mutex::default() }
    }

    pub(super) fn store(self: &Arc<Self>, limit: &Limit, key: Key, text: &str, quota: Quota) {
        let mut queue = self.queue.lock();
        if queue.pending.len() < MAX_PENDING {
            let name = (limit.name().to_owned(), key.to_string());
            let text = Vec::from_iter(text.split_whitespace()).join(" ");
            let rate = Rate { limit: limit.clone(), key, text, quota, answered_at: SystemTime::now() };
            queue.pending.insert(name, rate);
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

    async fn write(&self, rate: &Rate) -> Result<(), StoreError> {
        let Rate { limit, key, .. } = rate;
        let stored = StoredPlan::read(&self.limiter, limit, key).await?;
        let mut plan = stored.clone().unwrap_or_default();
        plan.rate.clone_from(&rate.text);
        if internal::is_billing_period(limit.quota()) {
            // A plan without a cap has the boundaries of the file's rate.
            let quota = if internal::is_uncapped(rate.quota) { limit.quota() } else { rate.quota };
            plan.periods.change_to(quota, rate.answered_at);
        }
        if stored.as_ref() == Some(&plan) {
            return Ok(());
        }
        plan.write(&self.limiter, limit, key).await
    }
}
