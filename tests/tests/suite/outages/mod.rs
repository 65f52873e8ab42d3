mod announced;
mod cluster;
mod connections;
mod credentials;
mod exactly_once;
mod flush;
mod health;
mod hidden_shards;
mod idle;
#[cfg(target_os = "linux")]
mod kvrocks;
mod local_state;
mod lookups;
mod loss;
mod observability;
mod outbound;
mod overload;
mod policies;
mod reasons;
mod restoring;
mod rotation;
mod sentinel;
mod settlements;
mod slots;
mod standalone;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
pub use loss::is_marked;
use parking_lot::Mutex;
pub use policies::without_redis;
use tokio::task::JoinHandle;
use tower_weir::{DecidedBy, FailurePolicy, Key, Limit, Limiter, Quota, RedisConfig, StoreErrorKind};
use weir_tests::{PATIENCE, ms, until};

/// A limiter with a deadline that faults will pass.
pub fn hasty(redis: impl Into<RedisConfig>) -> Limiter {
    Limiter::builder().timeout(ms(400)).redis(redis).unwrap()
}

/// Waits until an error names the `cause`, which a background task has to find first.
async fn reports(limiter: &Limiter, cause: &str) {
    let error = async || limiter.peek(&limit(), &Key::global()).await.unwrap_err().to_string();
    until("the cause is known", async || error().await.contains(cause)).await;
}

/// Makes requests until Redis is taken to be down, so that no later one is in doubt.
pub async fn knows_of_outage(limiter: &Limiter) {
    until("the outage is known", async || {
        let _ = limiter.ping().await;
        limiter.health().servers().iter().any(|server| server.state() == tower_weir::ServerState::Down)
    })
    .await;
}

/// Waits until Redis takes writes and nothing is pending.
pub async fn has_caught_up(limiter: &Limiter) {
    until("it has caught up", async || limiter.ping().await.is_ok() && limiter.health().owed() == 0).await;
}

fn limit() -> Limit {
    Limit::new("traffic", Quota::per_day(10))
}

/// Continuous requests under each policy. Each has a key of its own, so a second charge shows.
pub struct Traffic {
    limiter: Limiter,
    state: Arc<State>,
    callers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct State {
    stop: AtomicBool,
    served: AtomicU64,
    failures: Mutex<HashSet<(FailurePolicy, StoreErrorKind)>>,
    unanswered: Mutex<Vec<Key>>,
}

const POLICIES: [FailurePolicy; 3] = [FailurePolicy::Open, FailurePolicy::Closed, FailurePolicy::Local];

impl Traffic {
    pub fn start(limiter: &Limiter) -> Self {
        let state = Arc::new(State::default());
        let caller = |policy: &FailurePolicy| tokio::spawn(call(limiter.clone(), *policy, state.clone()));
        Self {
            callers: POLICIES.iter().cycle().take(6).map(caller).collect(),
            limiter: limiter.clone(),
            state,
        }
    }

    pub async fn running(limiter: &Limiter) -> Self {
        let traffic = Self::start(limiter);
        traffic.is_served().await;
        traffic
    }

    pub async fn is_served(&self) {
        let before = self.state.served.load(Relaxed);
        until("Redis decides requests", async || self.state.served.load(Relaxed) > before + 30).await;
    }

    /// Waits until every policy has met one of these errors.
    pub async fn fails_with(&self, kinds: &[StoreErrorKind]) {
        until(&format!("every policy has met one of {kinds:?}"), async || {
            let failures = self.state.failures.lock();
            POLICIES.iter().all(|policy| kinds.iter().any(|kind| failures.contains(&(*policy, *kind))))
        })
        .await;
        self.state.failures.lock().clear();
    }

    /// Checks that limiting is exact again, and that no request hung, panicked or was charged twice.
    pub async fn recovers(self) {
        is_exact(&self.limiter).await;
        self.is_served().await;
        self.state.stop.store(true, Relaxed);
        join_all(self.callers).await.into_iter().for_each(Result::unwrap);
        let unanswered = std::mem::take(&mut *self.state.unanswered.lock());
        for keys in unanswered.chunks(64) {
            until("the keys can be read", async || {
                let limit = limit();
                let usages = join_all(keys.iter().map(|key| self.limiter.peek(&limit, key))).await;
                assert!(usages.iter().flatten().all(|usage| usage.remaining() >= 9), "charged twice");
                usages.iter().all(Result::is_ok)
            })
            .await;
        }
    }
}

async fn call(limiter: Limiter, policy: FailurePolicy, state: Arc<State>) {
    let limit = limit().on_failure(policy);
    while !state.stop.load(Relaxed) {
        let key = Key::id(fastrand::u128(..));
        let result =
            tokio::time::timeout(PATIENCE / 3, limiter.check(&limit, &key)).await.expect("a request hung");
        let (error, by) = match &result {
            Ok(allowed) => (allowed.store_error(), Some(allowed.decided_by())),
            Err(denied) => (denied.store_error(), None),
        };
        if let Some(error) = error {
            let expected = match policy {
                FailurePolicy::Closed => None,
                FailurePolicy::Open if error.kind() != StoreErrorKind::Overloaded => {
                    Some(DecidedBy::FailurePolicy)
                }
                _ => Some(DecidedBy::Local),
            };
            assert_eq!(by, expected, "{policy:?} after {error}");
            state.failures.lock().insert((policy, error.kind()));
            state.unanswered.lock().push(key);
        } else {
            assert_eq!((by, result.unwrap().remaining()), (Some(DecidedBy::Redis), Some(9)), "charged twice");
            state.served.fetch_add(1, Relaxed);
        }
        tokio::time::sleep(ms(4)).await;
    }
}

/// Waits until Redis decides every request on some new keys, and checks the count on each.
pub async fn is_exact(limiter: &Limiter) {
    until("limiting is exact", async || {
        let keys: Vec<Key> = (0..24).map(|_| Key::id(fastrand::u128(..))).collect();
        join_all(keys.iter().map(|key| decides_exactly(limiter, key)))
            .await
            .into_iter()
            .all(|decided| decided)
    })
    .await;
}

/// Whether Redis decided all of a burst on a new `key`. If it did, the count must be right.
pub async fn decides_exactly(limiter: &Limiter, key: &Key) -> bool {
    let limit = limit().on_failure(FailurePolicy::Closed);
    let results = join_all((0..14).map(|_| limiter.check(&limit, key))).await;
    let decided =
        !results.iter().any(|result| result.as_ref().is_err_and(|denied| denied.store_error().is_some()));
    assert!(!decided || results.iter().flatten().count() == 10);
    decided
}
