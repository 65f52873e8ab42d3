//! How one key stands under every limit that can have it.

use std::time::SystemTime;

use futures_util::future::try_join_all;
use tower_weir::{BoxError, ChangeError, Key, Limit, Limiter, Override, Report, Usage, internal};

use crate::operator::{Catalog, reports::is_about_one_key, target::is_idle};

/// A page of this many limits takes Redis a few milliseconds.
const AT_ONCE: usize = 128;

pub(super) struct LimitStatus {
    /// The limit as the file has it for this key.
    pub(super) limit: Limit,
    /// It is `None` if the limit is counted in each instance's memory.
    pub(super) usage: Option<Usage>,
    /// Whether the quota in `usage` is certain. If it is not, then neither is what remains.
    pub(super) is_plan_known: bool,
    pub(super) is_in_shadow: bool,
    pub(super) blocked_for: Option<std::time::Duration>,
    pub(super) overrides: Vec<Override>,
    /// The current billing period, if the limit has one.
    pub(super) report: Option<Report>,
}

impl LimitStatus {
    /// Whether anything is stored for the key under this limit.
    pub(super) fn is_in_use(&self) -> bool {
        self.usage.as_ref().is_some_and(|usage| !is_idle(usage))
            || self.blocked_for.is_some()
            || !self.overrides.is_empty()
    }
}

/// The live overrides. There are none if they are off.
pub(super) async fn live_overrides(limiter: &Limiter) -> Result<Vec<Override>, BoxError> {
    match limiter.overrides().await {
        Err(ChangeError::Store(error)) => Err(error.into()),
        result => Ok(result.unwrap_or_default()),
    }
}

/// The key's status under each limit, with the limits that it uses first.
pub(super) async fn read(catalog: &Catalog, key: &Key) -> Result<Vec<LimitStatus>, BoxError> {
    let limiter = catalog.limiter()?;
    let mut overrides = live_overrides(&limiter).await?;
    overrides.retain(|one| one.key() == key);
    let mut statuses = Vec::new();
    for limits in catalog.limits_for(key).chunks(AT_ONCE) {
        let page =
            Vec::from_iter(limits.iter().map(|limit| read_one(catalog, &limiter, limit, key, &overrides)));
        statuses.extend(try_join_all(page).await?);
    }
    statuses.sort_by_key(|status| !status.is_in_use());
    Ok(statuses)
}

async fn read_one(
    catalog: &Catalog,
    limiter: &Limiter,
    limit: &Limit,
    key: &Key,
    overrides: &[Override],
) -> Result<LimitStatus, BoxError> {
    let plan = catalog.plan_of(limiter, limit, key).await?;
    let limit = limit.with_quota(plan.unwrap_or_else(|| catalog.quota_of(limit, key)));
    let usage = limiter.peek(&limit, key).await?;
    let overrides = Vec::from_iter(overrides.iter().filter(|one| one.limit_name() == limit.name()).cloned());
    // An override of a billing period keeps the window and the credits of the plan beneath it.
    let replaces_plan = !overrides.is_empty() && !internal::is_billing_period(limit.quota());

    let is_reachable = !internal::is_per_instance(&limit);
    let window = usage.limit().quota().window_at(SystemTime::now());
    let report = match window.filter(|_| is_reachable && internal::is_billing_period(limit.quota())) {
        Some(window) => match limiter.report(&limit, key, window).await {
            Err(error) if !is_about_one_key(&error) => return Err(error.into()),
            result => result.ok(),
        },
        None => None,
    };
    Ok(LimitStatus {
        is_plan_known: plan.is_some() || replaces_plan,
        is_in_shadow: catalog.is_in_shadow(&limit, key),
        blocked_for: usage.blocked_for(),
        usage: is_reachable.then_some(usage),
        limit,
        overrides,
        report,
    })
}
