//! The service's recent answers, by the hash of the credential. They outlast a reload.

use std::{sync::Arc, time::Duration};

use quick_cache::{Weighter, sync::Cache};
use tokio::time::Instant;
use tower_weir::{
    Key,
    internal::{NoPlan, Plan},
};

use super::answer::Answer;

/// This holds about 80,000 usual answers.
const MAX_BYTES: u64 = 256 << 20;
const MAX_REFUSALS: usize = 10_000;
const INVALID_FOR: Duration = Duration::from_secs(5);
/// After a failure, the service is not asked about the same credential for this long.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Answers {
    known: Cache<Key, Known, BySize>,
    /// These are kept apart, so that made-up credentials cannot push the customers' answers out.
    refusals: Cache<Key, (NoPlan, Instant)>,
}

/// The last good answer for a credential.
#[derive(Clone)]
pub(super) struct Known {
    pub(super) answer: Arc<Answer>,
    pub(super) plan: Arc<Plan>,
    /// Says under which version of the rules file the plan was made from the answer.
    pub(super) version: u64,
    pub(super) answered_at: Instant,
    /// When a later lookup last failed.
    pub(super) failed_at: Option<Instant>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Known> for BySize {
    fn weight(&self, _: &Key, known: &Known) -> u64 {
        known.answer.size()
    }
}

impl Answers {
    pub(super) fn new() -> Self {
        Self { known: Cache::with_weighter(10_000, MAX_BYTES, BySize), refusals: Cache::new(MAX_REFUSALS) }
    }

    pub(super) fn known(&self, key: &Key) -> Option<Known> {
        self.known.get(key)
    }

    pub(super) fn remember(&self, key: Key, known: Known) {
        self.refusals.remove(&key);
        self.known.insert(key, known);
    }

    /// Why the credential was refused a moment ago, if it was.
    pub(super) fn refusal(&self, key: &Key) -> Option<NoPlan> {
        let (refusal, until) = self.refusals.get(key)?;
        (Instant::now() < until).then_some(refusal)
    }

    /// A revoked credential must not come back when the service later fails, so its last answer is forgotten.
    pub(super) fn remember_invalid(&self, key: Key) {
        self.known.remove(&key);
        self.refusals.insert(key, (NoPlan::Invalid, Instant::now() + INVALID_FOR));
    }

    pub(super) fn remember_failure(&self, key: Key) {
        if let Some(known) = self.known.peek(&key) {
            self.known.insert(key.clone(), Known { failed_at: Some(Instant::now()), ..known });
        }
        self.refusals.insert(key, (NoPlan::Unavailable, Instant::now() + RETRY_INTERVAL));
    }
}
