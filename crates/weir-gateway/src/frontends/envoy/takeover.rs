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
    BoxError, ChangeError, Key, Limit, Limiter, Quota, ServerState, StoreError, StoreErrorKind, internal,
};

use super::{
    domains::Domains,
    key::{DescriptorKey, StoredValues, Value},
    moving::{Move, UPGRADE},
    tree::own_limit_name,
};

const PAUSE: Duration = Duration::from_secs(1);

/// The stored keys that a sweep moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Which {
    InClear,
    /// Also the hashes of values that the files now name, and so keep readable. Only the first sweep under new files does
    /// that, or two instances with different files would keep moving a count back and forth.
    All,
}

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
        let is_up = || self.limiter.health().servers().iter().all(|server| server.state() == ServerState::Up);
        if !key.earlier.is_empty() && self.may_have_any.load(Relaxed) && is_up() {
            for old in &key.earlier {
                let _ = self.move_counter(limit, old, &key.key).await;
            }
        }
    }

    /// Has requests ask again until the next sweep, as new files may call more values secret.
    pub(super) fn start_again(&self) {
        self.may_have_any.store(true, Relaxed);
    }

    /// Sweeps until nothing has been found for a while, or the ACL turns out to forbid it.
    pub(super) async fn keep_sweeping(&self, domains: &Domains) {
        let mut last_found = Instant::now();
        let mut which = Which::All;
        while last_found.elapsed() < UPGRADE {
            let began = Instant::now();
            match self.sweep(domains, std::mem::replace(&mut which, Which::InClear)).await {
                Ok(true) => last_found = Instant::now(),
                Err(error) if error.downcast_ref().is_some_and(is_forbidden) => return,
                Ok(false) | Err(_) => {}
            }
            sleep(PAUSE.max(10 * began.elapsed())).await;
        }
    }

    /// Takes over all that it can, and says whether it found anything.
    pub(super) async fn sweep(&self, domains: &Domains, which: Which) -> Result<bool, BoxError> {
        let overrides = self.move_overrides(domains, which).await.and(self.move_blocks(domains, which).await);
        let own = domains.trees.keys().map(|domain| Limit::new(own_limit_name(domain), Quota::unlimited()));
        let limits = Vec::from_iter(domains.limits().chain(own));
        let is_in_clear = |limit: &Limit, key: &Key| {
            new_key(domains, which, limit.name(), key).is_some()
                || own_is_in_clear(domains, limit.name(), key)
        };
        let found = internal::stored_keys(&self.limiter, &limits, is_in_clear).await?;
        self.may_have_any.store(!found.is_empty(), Relaxed);
        for (place, old) in &found {
            // The quota of a descriptor's own limit is known only to its next request.
            if let Some((limit, new)) = new_key(domains, which, limits[*place].name(), old) {
                self.move_counter(&limit, old, &new).await?;
            }
        }
        overrides.map(|()| !found.is_empty())
    }

    async fn move_overrides(&self, domains: &Domains, which: Which) -> Result<(), BoxError> {
        let overrides = match self.limiter.overrides().await {
            Err(ChangeError::Invalid(_)) => return Ok(()),
            overrides => overrides?,
        };
        for old in overrides {
            let Some((limit, new)) = new_key(domains, which, old.limit_name(), old.key()) else { continue };
            let Ok(time) = old.ends().map(|ends| ends.duration_since(SystemTime::now())).transpose() else {
                continue;
            };
            self.limiter.set_override(&limit, &new, old.quota(), time).await?;
            self.move_counter(&limit, old.key(), &new).await?;
            self.limiter.clear_override(&limit, old.key()).await?;
        }
        Ok(())
    }

    async fn move_blocks(&self, domains: &Domains, which: Which) -> Result<(), BoxError> {
        for (name, old, _) in internal::named_blocks(&self.limiter) {
            if let Some((limit, new)) = new_key(domains, which, &name, &old) {
                self.move_counter(&limit, &old, &new).await?;
            }
        }
        Ok(())
    }

    /// It is a task of its own, as a request can be dropped between two of its steps.
    async fn move_counter(&self, limit: &Limit, old: &Key, new: &Key) -> Result<(), BoxError> {
        let limiter = self.limiter.clone();
        let limit = limit.clone();
        let old = old.clone();
        let new = new.clone();
        tokio::spawn(async move { Move { limiter, limit, old, new }.run().await }).await?
    }
}

fn is_forbidden(error: &StoreError) -> bool {
    error.kind() == StoreErrorKind::Auth
}

/// The limit and the new key of a stored `key` that has to move.
fn new_key(domains: &Domains, which: Which, limit: &str, key: &Key) -> Option<(Limit, Key)> {
    let (rule, found) = domains.find(limit, &StoredValues::of(key).values()).ok()?;
    let is_stored_value =
        |key: &Key| ["id:", "s:", "("].iter().any(|start| key.to_string().starts_with(start));
    let has_to_move = match which {
        Which::InClear => found.earlier.contains(key),
        Which::All => found.key != *key && is_stored_value(key),
    };
    has_to_move.then(|| (rule.limit.clone(), found.key))
}

fn own_is_in_clear(domains: &Domains, limit: &str, key: &Key) -> bool {
    let name = limit.strip_suffix('/').map(|name| percent_decode_str(name).decode_utf8_lossy());
    let Some(domain) = name.and_then(|name| domains.trees.get(&*name)) else { return false };
    let stored = StoredValues::of(key);
    let values = stored.values();
    let entries = values.as_chunks().0.iter().filter_map(|pair| match *pair {
        [Value::Plain(key), value] => Some((key, value)),
        _ => None,
    });
    domain.own_key(&Vec::from_iter(entries)).earlier.contains(key)
}
