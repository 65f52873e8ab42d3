//! What an operator does to one key: blocks, resets and live overrides.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{
    engine::Clear,
    handle::Limiter,
    overrides::{Entry, NamedBlock, Override, Overrides},
};
use crate::model::{
    ChangeError, Charge, Charges, ConfigError, Key, Limit, Quota, StoreError, StoreErrorKind, quota, quote,
};

/// Every instance reads them all after each change.
const MAX_OVERRIDES: usize = 10_000;

impl Limiter {
    /// Denies `key` under `limit` for `time`, on every instance, whether or not it has a count. Of two blocks the
    /// longer wins, and [`unblock`](Self::unblock) lifts it.
    ///
    /// It is set under the key's live override too. If the limit has [`block_for`](Limit::block_for), it also holds under a
    /// plan that has another period or algorithm. The command `weir block` makes one that does so under any limit.
    ///
    /// # Errors
    ///
    /// If `time` is not from 1 ms to 366 days, the limit is unlimited or [leased](Limit::leased), or the store fails.
    /// In that last case the block reaches Redis when that is back, and until then the local policy holds it in this instance.
    pub async fn block(&self, limit: &Limit, key: &Key, time: Duration) -> Result<(), ChangeError> {
        let charge = Charge::new(limit, key).cost(quota::whole_ms("block", time)?);
        let counters = self.both_counters(charge).map_err(|error| ConfigError::new(error.to_string()))?;
        counters.iter().try_for_each(|charge| charge.limit.check_can_block())?;
        try_join_all(counters.iter().map(|charge| self.engine().block(charge))).await?;
        Ok(())
    }

    /// Forgets what `key` has used under `limit`, and lifts its block. Other instances that have
    /// just denied the key follow within 100 ms, or for a block from `weir block` within 2 s.
    ///
    /// A billing period keeps what it has [spent](Self::spent), and its spent credits. Slots stay taken until their requests end.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn reset(&self, limit: &Limit, key: &Key) -> Result<(), StoreError> {
        self.clear(Charge::new(limit, key), Clear::Usage).await
    }

    /// Lifts `key`'s block under `limit`, as [`reset`](Self::reset) does, and leaves its usage.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn unblock(&self, limit: &Limit, key: &Key) -> Result<(), StoreError> {
        self.clear(Charge::new(limit, key), Clear::Block).await
    }

    pub(crate) async fn clear(&self, charge: Charge, what: Clear) -> Result<(), StoreError> {
        let counters = self.both_counters(charge.clone())?;
        // The search for an earlier counter can wait for a whole deadline, and requests must not be refused meanwhile.
        counters.iter().for_each(|counter| self.engine().clear_local_state(counter, what));
        let earlier = self.engine().earlier_blocked_counter(&charge).await;
        if let Some(earlier) =
            earlier.filter(|earlier| counters.iter().all(|one| one.counter != earlier.counter))
        {
            self.engine().clear_local_state(&earlier, Clear::Block);
            self.engine().clear(&earlier, Clear::Block).await?;
        }
        for counter in &counters {
            self.engine().clear(counter, what).await?;
        }
        self.lift_named_block(&charge, what).await?;
        counters.iter().for_each(|counter| self.engine().queues.wake(counter));
        Ok(())
    }

    /// Denies `key` for `time` under every quota that a limit of this name has or gets. Of two blocks the longer wins.
    #[cfg(feature = "toml")]
    pub(crate) async fn block_by_name(
        &self,
        limit: &Limit,
        key: &Key,
        time: Duration,
    ) -> Result<(), ChangeError> {
        let live = self.live()?;
        let ms = quota::whole_ms("block", time)?;
        live.refresh().await?;
        let now = live.read_time().await?;
        let snapshot = live.snapshot.load_full();
        let known = snapshot.block(limit.name(), key).filter(|known| known.left(now) > 0);
        if known.is_none() && self.named_blocks().len() >= MAX_OVERRIDES {
            return Err(ConfigError::new(format!("there are {MAX_OVERRIDES} blocks; reset some")).into());
        }
        let ends_ms = now + known.map_or(0, |known| known.left(now)).max(ms);
        let mut counters = known.map(|known| known.counters.clone()).unwrap_or_default();
        for charge in self.both_counters(Charge::new(limit, key))? {
            if !counters.contains(&charge.quota()) {
                counters.push(charge.quota());
            }
        }
        let block = NamedBlock {
            limit: limit.name().to_owned(),
            counters,
            key: key.clone(),
            ends_ms,
            is_lifted: false,
        };
        Ok(live.write(Entry::Block(block)).await?)
    }

    /// Records or refunds the charges under their own quotas, whatever overrides say. One that costs nothing only reads its counter.
    #[cfg(feature = "toml")]
    pub(crate) async fn adjust_as_given(
        &self,
        operation: crate::store::Operation,
        charges: Vec<Charge>,
    ) -> Result<Vec<super::Usage>, StoreError> {
        super::attempt::Attempt::as_given(self.engine(), charges.into_iter().collect())
            .adjust(operation)
            .await
    }

    /// The operators' blocks that hold, as each one's limit, key and time left.
    pub(crate) fn named_blocks(&self) -> Vec<(String, Key, Duration)> {
        let Some(live) = &self.engine().overrides else { return Vec::new() };
        let snapshot = live.snapshot.load();
        let now = live.now();
        let holding = snapshot.blocks().filter(|block| block.left(now) > 0);
        holding
            .map(|block| (block.limit.clone(), block.key.clone(), Duration::from_millis(block.left(now))))
            .collect()
    }

    async fn lift_named_block(&self, charge: &Charge, what: Clear) -> Result<(), StoreError> {
        let Some(live) = &self.engine().overrides else { return Ok(()) };
        // An instance that may not read them goes by those that it knows, and a limit in memory needs no Redis.
        if let Err(error) = live.refresh_if_changed().await
            && error.kind() != StoreErrorKind::Auth
            && !charge.limit.is_per_instance()
        {
            return Err(error);
        }
        let known = live.snapshot.load().block(charge.limit.name(), &charge.key).cloned();
        let Some(block) = known.filter(|block| block.left(live.now()) > 0) else { return Ok(()) };
        for quota in &block.counters {
            let counter = Charge::new(&Limit::new(&block.limit, *quota), &block.key);
            self.engine().clear_local_state(&counter, what);
            self.engine().clear(&counter, what).await?;
        }
        live.write(Entry::Block(NamedBlock { is_lifted: true, ..block })).await
    }

    /// The counter of `own` under a live override, and then its own, which applies again when that ends.
    fn both_counters(&self, own: Charge) -> Result<Charges, StoreError> {
        let mut counters = Charges::from([self.attempt([own.clone()].into()).charges[0].clone_in_force()]);
        counters.iter().try_for_each(Charge::check_counter)?;
        let is_another = |current: &Charge| current.counter != own.counter || current.quota().is_unlimited();
        if counters.iter().all(is_another) && !own.quota().is_unlimited() {
            counters.push(own);
        }
        Ok(counters)
    }

    /// Gives `key` another `quota` under `limit`, for a `time` or until it is cleared. It reaches every instance
    /// within 2 s, and wins over any other quota.
    ///
    /// An override with a `time` lies on top of a permanent one, which applies again when that time is over by Redis's clock.
    /// A permanent override replaces both.
    ///
    /// The key keeps its usage if the period and the algorithm stay the same, as [`Quota::with_rate`] helps with. A billing
    /// period keeps its window, credits and overage, but for those that `quota` names. [`Quota::unlimited`] lifts its cap, and
    /// still counts every unit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// let limiter = Limiter::in_memory();
    /// let (api, key) = (Limit::new("api", Quota::per_minute(100)), Key::id("acme"));
    ///
    /// limiter.set_override(&api, &key, Quota::per_minute(5000), Some(Duration::from_secs(6 * 3600))).await?;
    /// assert_eq!(limiter.check(&api, &key).await?.remaining(), Some(4999));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If live overrides are off, there are 10,000 already, `time` is not from 1 ms to 366 days, or the store fails. Under a
    /// billing period, also if `quota` is of another kind, or has fewer credits than the key has spent.
    pub async fn set_override(
        &self,
        limit: &Limit,
        key: &Key,
        quota: Quota,
        time: Option<Duration>,
    ) -> Result<(), ChangeError> {
        let ms = time.map(|time| quota::whole_ms("time", time)).transpose()?;
        if limit.is_pool() {
            limit.check_pool(quota)?;
        }
        self.check_billing_override(limit, key, quota).await?;
        let is_another = |one: &&Override| (one.limit_name(), one.key()) != (limit.name(), key);
        if self.overrides().await?.iter().filter(is_another).count() >= MAX_OVERRIDES {
            let problem = format!(
                "there are {MAX_OVERRIDES} live overrides; clear some, and give plans in code or in the file"
            );
            return Err(ConfigError::new(problem).into());
        }
        let live = self.live()?;
        let now = live.read_time().await?;
        let permanent = |old: &Override| if old.ends_ms.is_none() { Some(old.quota) } else { old.beneath };
        let previous = live.snapshot.load().find(limit.name(), key).and_then(permanent);
        let beneath = ms.and(previous);
        // A higher allowance must not take away the credits or the billing day that an earlier override has given.
        let quota = previous.filter(|_| ms.is_none()).map_or(quota, |previous| quota.in_place_of(previous));
        let ends_ms = ms.map(|ms| now + ms);
        let new = Override { limit: limit.name().to_owned(), key: key.clone(), quota, ends_ms, beneath };
        Ok(live.write(Entry::Quota(new)).await?)
    }

    async fn check_billing_override(
        &self,
        limit: &Limit,
        key: &Key,
        quota: Quota,
    ) -> Result<(), ChangeError> {
        let usual = limit.quota();
        if usual.is_billing_period() && !quota.is_billing_period() && !quota.is_unlimited() {
            let problem = format!(
                "limit {} is a billing period, and \"{quota}\" is none; write a rate such as \"5000/month\" or \
                 \"5000/day in UTC\", or \"unlimited\". To slow the key down, override another limit",
                quote(limit.name())
            );
            return Err(ConfigError::new(problem).into());
        }
        // Credits of 0 are how a key is stopped.
        if quota.credits() == 0 {
            return Ok(());
        }
        let spent = self
            .engine()
            .peek(&Charge::of(limit.alone().with_quota(quota), key.clone()))
            .await?
            .0
            .credits_spent;
        if quota.credits() < spent {
            let problem = format!(
                "credits are a running total of all that a key has ever had, and {spent} are spent; to give it {} more, \
                 write \"credits {}\"",
                quota.credits(),
                spent + quota.credits()
            );
            return Err(ConfigError::new(problem).into());
        }
        Ok(())
    }

    /// Ends `key`'s overrides under `limit`, timed and permanent, and says whether it had any. What they admitted is never
    /// debt, but it counts in a billing period.
    ///
    /// # Errors
    ///
    /// If live overrides are off, or the store fails.
    pub async fn clear_override(&self, limit: &Limit, key: &Key) -> Result<bool, ChangeError> {
        let is_its = |one: &Override| (one.limit_name(), one.key()) == (limit.name(), key);
        let Some(old) = self.overrides().await?.into_iter().find(is_its) else { return Ok(false) };
        let live = self.live()?;
        let ends_ms = Some(live.read_time().await?);
        live.write(Entry::Quota(Override { ends_ms, ..old })).await?;
        Ok(true)
    }

    /// Reads the overrides that have not ended, in order of limit and key. A timed one comes before the permanent one that
    /// it lies on top of. Call it before you serve, so that the first requests already have them.
    ///
    /// # Errors
    ///
    /// If live overrides are off, or the store fails.
    pub async fn overrides(&self) -> Result<Vec<Override>, ChangeError> {
        let live = self.live()?;
        live.refresh().await?;
        let now = live.now();
        let mut overrides =
            Vec::from_iter(live.snapshot.load().overrides().flat_map(|one| one.live_layers(now)));
        overrides.sort_by(|a, b| (a.limit_name(), a.key.as_str()).cmp(&(b.limit_name(), b.key.as_str())));
        Ok(overrides)
    }

    /// What all instances have decided in the last `since`. It is `None` if this limiter keeps no activity.
    #[cfg(feature = "toml")]
    pub(crate) async fn activity(
        &self,
        since: Duration,
        limits: &[Limit],
    ) -> Option<Result<super::Activity, StoreError>> {
        Some(self.engine().activity.as_ref()?.read(since, limits).await)
    }

    /// Reads the live overrides now, if they are on.
    pub(crate) async fn refresh_overrides(&self) -> Result<(), StoreError> {
        let Some(overrides) = &self.engine().overrides else { return Ok(()) };
        overrides.refresh().await
    }

    fn live(&self) -> Result<&Overrides, ConfigError> {
        self.engine().overrides.as_deref().ok_or_else(|| {
            ConfigError::new(
                "live overrides are off; remove `overrides = false` from [store], or the call to \
                 `LimiterBuilder::without_live_overrides`, for every instance",
            )
        })
    }
}
