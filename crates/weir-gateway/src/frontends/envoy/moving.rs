//! Moves one key's counts and blocks to another key, while an old instance may still be counting under the first.

use std::time::Duration;

use tower_weir::{BoxError, Charge, FailurePolicy, Key, Limit, Limiter, Quota, internal};

/// Instances that store secrets in clear may run beside this one for a while, so their counters are looked for again for this long.
pub(super) const UPGRADE: Duration = Duration::from_secs(600);

pub(super) struct Move {
    pub(super) limiter: Limiter,
    pub(super) limit: Limit,
    pub(super) old: Key,
    pub(super) new: Key,
}

impl Move {
    /// The new key is written first, so that a failure loses nothing.
    pub(super) async fn run(&self) -> Result<(), BoxError> {
        let Self { limiter, limit, old, new } = self;
        let in_force = limiter.peek(limit, old).await?;
        // An override of another period counts apart, and the key's own count is still there when it ends.
        let mut counters = vec![in_force.limit().clone(), limit.clone()];
        counters.retain(|counter| !counter.quota().is_unlimited());
        counters.dedup_by(|one, other| internal::share_counts(one.quota(), other.quota()));
        if counters.len() < 2 && in_force.used() == 0 && in_force.blocked_for().is_none() {
            return Ok(());
        }
        // Two that moved one counter at the same time would count it twice.
        let lock = Limit::new("weir-takeover", Quota::concurrent(1)).on_failure(FailurePolicy::Closed);
        let _only_one = limiter.until_ready(&lock, new).await?;
        let by_name = internal::named_blocks(limiter)
            .into_iter()
            .find(|(name, key, _)| name == limit.name() && key == old);
        if let Some((.., time)) = by_name {
            internal::block_by_name(limiter, limit, new, time).await?;
        }
        for counter in &counters {
            self.copy_growth(counter).await?;
        }
        // Each deletion gives an old instance's client a whole new budget there, so they must be rare.
        let deletions = self.own_limit("moved", Quota::new(1, UPGRADE)?).on_failure(FailurePolicy::Closed);
        if limiter.check(&deletions, new).await.is_ok() {
            internal::erase(limiter, limit, old).await?;
            for counter in &counters {
                internal::erase(limiter, &self.own_limit("copied", counter.quota()), new).await?;
            }
        }
        Ok(())
    }

    async fn copy_growth(&self, counter: &Limit) -> Result<(), BoxError> {
        let Self { limiter, old, new, .. } = self;
        let copied = self.own_limit("copied", counter.quota());
        let both =
            |key, cost| vec![Charge::new(counter, key).cost(cost), Charge::new(&copied, new).cost(cost)];
        let [usage, had] = &internal::record_as_given(limiter, both(old, 0)).await?[..] else {
            return Ok(());
        };
        internal::record_as_given(limiter, both(new, usage.used().saturating_sub(had.used()))).await?;
        if let Some(time) = usage.blocked_for() {
            limiter.block(counter, new, time).await?;
        }
        Ok(())
    }

    fn own_limit(&self, purpose: &str, quota: Quota) -> Limit {
        Limit::new(format!("weir-{purpose}/{}", self.limit.name()), quota)
    }
}
