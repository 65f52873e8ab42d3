use std::time::Duration;

use super::{
    handle::Limiter,
    overrides::{Override, Overrides},
};
use crate::model::{ChangeError, ConfigError, Key, Limit, Quota, quota};

/// Every instance reads them all after each change.
const MAX_OVERRIDES: usize = 10_000;

impl Limiter {
    /// Gives `key` another `quota` under `limit`, for a `time` or until it is cleared. It reaches every instance that
    /// has [live overrides](crate::LimiterBuilder::live_overrides) within 2 s, and wins over any other quota.
    ///
    /// The key keeps its usage if the period and the algorithm stay the same, as [`Quota::with_rate`] helps with.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// let limiter = Limiter::builder().live_overrides().in_memory();
    /// let (api, key) = (Limit::new("api", Quota::per_minute(100)), Key::id("acme"));
    ///
    /// limiter.set_override(&api, &key, Quota::per_minute(5000), Some(Duration::from_secs(6 * 3600))).await?;
    /// assert_eq!(limiter.check(&api, &key).await?.remaining(), Some(4999));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If live overrides are off, there are 10,000 already, `time` is not from 1 ms to 366 days, or the store fails.
    pub async fn set_override(
        &self,
        limit: &Limit,
        key: &Key,
        quota: Quota,
        time: Option<Duration>,
    ) -> Result<(), ChangeError> {
        let ms = time.map(|time| quota::whole_ms("time", time)).transpose()?;
        let live = self.overrides().await?;
        if live.iter().filter(|one| (one.limit_name(), one.key()) != (limit.name(), key)).count()
            >= MAX_OVERRIDES
        {
            return Err(ConfigError::new(format!(
                "there are {MAX_OVERRIDES} live overrides; clear some, and give plans in code or in the file"
            ))
            .into());
        }
        let ends_ms = ms.map(|ms| self.clock().wall_ms() + ms);
        Ok(self
            .live()?
            .write(Override { limit: limit.name().to_owned(), key: key.clone(), quota, ends_ms })
            .await?)
    }

    /// Ends `key`'s override under `limit`, and says whether it had one. What that admitted is never debt.
    ///
    /// # Errors
    ///
    /// If live overrides are off, or the store fails.
    pub async fn clear_override(&self, limit: &Limit, key: &Key) -> Result<bool, ChangeError> {
        let live = self.overrides().await?;
        let Some(old) = live.into_iter().find(|one| (one.limit_name(), one.key()) == (limit.name(), key))
        else {
            return Ok(false);
        };
        self.live()?.write(Override { ends_ms: Some(self.clock().wall_ms()), ..old }).await?;
        Ok(true)
    }

    /// Reads the overrides that have not ended, in order of limit and key. Call it before you serve, so that the
    /// first requests already have them.
    ///
    /// # Errors
    ///
    /// If live overrides are off, or the store fails.
    pub async fn overrides(&self) -> Result<Vec<Override>, ChangeError> {
        self.live()?.refresh().await?;
        let now = self.clock().wall_ms();
        let mut live =
            Vec::from_iter(self.live()?.snapshot.load().all().filter(|one| one.is_live(now)).cloned());
        live.sort_by(|a, b| (a.limit_name(), a.key.as_str()).cmp(&(b.limit_name(), b.key.as_str())));
        Ok(live)
    }

    fn live(&self) -> Result<&Overrides, ConfigError> {
        self.engine.overrides.as_deref().ok_or_else(|| {
            ConfigError::new(
                "live overrides are off; set `overrides = true` in [store], or call `LimiterBuilder::live_overrides`, for \
                 every instance",
            )
        })
    }
}
