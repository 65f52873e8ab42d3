//! Moves what was stored under a secret in clear to the secret's hash.
//!
//! A request can find its own old counter, but only by sending Redis that secret. So a scan looks for such counters too,
//! and requests stop asking once it finds none.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use tokio::time::{Instant, sleep};
use tower_weir::{
    BoxError, ChangeError, Charge, FailurePolicy, Key, Limit, Limiter, Quota, ServerState, StoreError,
    StoreErrorKind, internal,
};

use super::{
    domains::Domains,
    key::{DescriptorKey, values_in},
    tree::own_limit_name,
};

/// Instances that store secrets in clear may run beside this one for a while, so it looks again for this long.
const UPGRADE: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Takeover {
    limiter: Limiter,
    may_have_any: AtomicBool,
}

impl Takeover {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self { limiter, may_have_any: AtomicBool::new(true) }
    }

    /// Takes over a request's old counter, if it may have one. What fails here is reported by the decision after it.
    pub(super) async fn before(&self, limit: &Limit, key: &DescriptorKey) {
        if let Some(old) = key.in_clear.as_ref().filter(|_| self.may_have_any.load(Relaxed))
            && self.limiter.health().servers().iter().all(|server| server.state() == ServerState::Up)
        {
            let _ = Box::pin(self.move_counter(limit, old, &key.key)).await;
        }
    }

    /// Has requests ask again until the next sweep, as new files may call more values secret.
    pub(super) fn start_again(&self) {
        self.may_have_any.store(true, Relaxed);
    }

    /// Sweeps until nothing has been found for a while, or the ACL turns out to forbid it.
    pub(super) async fn keep_sweeping(&self, domains: &Domains) {
        let mut last_found = Instant::now();
        while last_found.elapsed() < UPGRADE {
            let began = Instant::now();
            match self.sweep(domains).await {
                Ok(true) => last_found = Instant::now(),
                Err(error) if error.downcast_ref().is_some_and(is_forbidden) => return,
                Ok(false) | Err(_) => {}
            }
            sleep(PAUSE.max(10 * began.elapsed())).await;
        }
    }

    /// Takes over all that it can, and says whether it found anything.
    pub(super) async fn sweep(&self, domains: &Domains) -> Result<bool, BoxError> {
        let overrides = self.move_overrides(domains).await;
        let own = domains.trees.keys().map(|domain| Limit::new(own_limit_name(domain), Quota::unlimited()));
        let limits = Vec::from_iter(domains.limits().chain(own));
        let is_in_clear = |limit: &Limit, key: &Key| {
            hashed(domains, limit.name(), key).is_some() || own_is_in_clear(domains, limit.name(), key)
        };
        let found = internal::stored_keys(&self.limiter, &limits, is_in_clear).await?;
        self.may_have_any.store(!found.is_empty(), Relaxed);
        for (place, old) in &found {
            // The quota of a descriptor's own limit is known only to its next request.
            if let Some((limit, new)) = hashed(domains, limits[*place].name(), old) {
                self.move_counter(&limit, old, &new).await?;
            }
        }
        overrides.map(|()| !found.is_empty())
    }

    async fn move_overrides(&self, domains: &Domains) -> Result<(), BoxError> {
        let overrides = match self.limiter.overrides().await {
            Err(ChangeError::Invalid(_)) => return Ok(()),
            overrides => overrides?,
        };
        for old in overrides {
            let Some((limit, new)) = hashed(domains, old.limit_name(), old.key()) else { continue };
            let Ok(time) = old.ends().map(|ends| ends.duration_since(SystemTime::now())).transpose() else {
                continue;
            };
            // The counter is that of the override's quota, so it moves while both keys have that.
            self.limiter.set_override(&limit, &new, old.quota(), time).await?;
            self.move_counter(&limit, old.key(), &new).await?;
            self.limiter.clear_override(&limit, old.key()).await?;
        }
        Ok(())
    }

    async fn move_counter(&self, limit: &Limit, old: &Key, new: &Key) -> Result<(), BoxError> {
        let limiter = &self.limiter;
        let stored = async || {
            let usage = limiter.peek(limit, old).await?;
            Ok::<_, BoxError>(Some(usage).filter(|usage| usage.used() > 0 || usage.blocked_for().is_some()))
        };
        if stored().await?.is_none() {
            return Ok(());
        }
        // Two that moved one counter at the same time would count it twice.
        let lock = Limit::new("weir-takeover", Quota::concurrent(1)).on_failure(FailurePolicy::Closed);
        let _only_one = limiter.until_ready(&lock, new).await?;
        let Some(usage) = stored().await? else { return Ok(()) };
        limiter.reset(limit, old).await?;
        // If Redis fails now, these two are kept and sent later.
        let recorded = limiter.record([Charge::new(limit, new).cost(usage.used())]).await;
        if let Some(time) = usage.blocked_for() {
            limiter.block(limit, new, time).await?;
        }
        Ok(recorded.map(drop)?)
    }
}

fn is_forbidden(error: &StoreError) -> bool {
    error.kind() == StoreErrorKind::Auth
}

/// The limit and the new key of a stored `key` that has a secret in clear.
fn hashed(domains: &Domains, limit: &str, key: &Key) -> Option<(Limit, Key)> {
    let values: Vec<String> = values_in(key).into_iter().collect::<Option<_>>()?;
    let (rule, found) = domains.find(limit, &values).ok()?;
    (found.in_clear.as_ref() == Some(key)).then(|| (rule.limit.clone(), found.key))
}

fn own_is_in_clear(domains: &Domains, limit: &str, key: &Key) -> bool {
    let name = limit.strip_suffix('/').map(|name| percent_decode_str(name).decode_utf8_lossy());
    let Some(domain) = name.and_then(|name| domains.trees.get(&*name)) else { return false };
    let values = Vec::from_iter(values_in(key).into_iter().map(Option::unwrap_or_default));
    let entries = Vec::from_iter(values.as_chunks().0.iter().map(|[key, value]| (key.as_str(), value)));
    domain.own_key(&entries).in_clear.as_ref() == Some(key)
}
