//! One limit for HTTP requests.

use std::{sync::Arc, time::Duration};

use http::{StatusCode, request::Parts};

use super::{
    costs::{CostSource, PathCosts},
    exempt::Predicate,
    modes::{Counting, MissingKey, Mode},
};
use crate::{
    extract::{BoxError, KeyBy, Lookup, Plan},
    model::{FailurePolicy, Key, Limit, Quota},
};

type CostFn = dyn Fn(&Parts) -> u64 + Send + Sync;
type QuotaFn = dyn Fn(&Parts) -> Option<Quota> + Send + Sync;

/// Where a request's quota comes from, unless its key has an override.
#[derive(Clone)]
pub(super) enum QuotaSource {
    Own,
    Closure(Arc<QuotaFn>),
    Lookup(Lookup<Quota>),
    /// The plan that the gateway has looked up, if that has a rate for this limit.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    Plan,
}

/// A [`Limit`] applied to HTTP requests: how to find the key, the cost and the quota.
///
/// ```
/// # use tower_weir::{Key, KeyBy, Quota, Rule};
/// #[derive(Clone)]
/// struct Customer { id: u64, plan: Quota }
///
/// let rule = Rule::new("api", Quota::per_minute(60))
///     .key(KeyBy::extension(|customer: &Customer| Key::id(customer.id)))
///     .quota_fn(|request| request.extensions.get::<Customer>().map(|customer| customer.plan));
/// ```
///
/// For a block or a lease, make the `Limit` first and use `Rule::from`.
#[derive(Clone)]
#[must_use]
pub struct Rule {
    pub(super) limit: Limit,
    pub(super) key: KeyBy,
    pub(super) has_default_key: bool,
    pub(super) fair: Fair,
    pub(super) missing_key: MissingKey,
    pub(super) mode: Mode,
    pub(super) cost: u64,
    pub(super) cost_fn: Option<Arc<CostFn>>,
    pub(super) path_costs: Option<Arc<PathCosts>>,
    /// Where the gateway finds the true cost, if the cost is only an estimate.
    pub(super) cost_source: Option<CostSource>,
    pub(super) quota_source: QuotaSource,
    pub(super) falls_back_on_own_quota: bool,
    pub(super) lookup_timeout: Duration,
    pub(super) max_wait: Duration,
    skip_if: Option<Predicate>,
    /// `None` for all.
    pub(super) counted_statuses: Option<Arc<[StatusCode]>>,
}

impl Rule {
    /// A rule that charges each client address one unit per request.
    pub fn new(name: impl AsRef<str>, quota: Quota) -> Self {
        Limit::new(name, quota).into()
    }

    /// The rule's limit, to give to the [`Limiter`](crate::Limiter) with a key.
    ///
    /// If the rule has a [`quota_fn`](Self::quota_fn), the key's counter depends on its plan. So `peek`, `reset`, `block`,
    /// `record` and `refund` then fail unless they get `rule.limit().with_quota(plan)`.
    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    /// Where to find the key.
    // The compiler quotes the line of a bound that fails, so a comment there reaches whoever got it wrong.
    pub fn key(
        mut self,
        key: impl Into<KeyBy>, // For a closure, use `KeyBy::from_fn`. For a header, use `KeyBy::header`.
    ) -> Self {
        (self.key, self.has_default_key) = (key.into(), false);
        self
    }

    /// What to do with a request that has no key, or no tenant.
    pub fn missing_key(mut self, missing_key: MissingKey) -> Self {
        self.missing_key = missing_key;
        self
    }

    /// Whether to enforce the rule.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// What each request costs. The default is 1.
    pub fn cost(mut self, units: u64) -> Self {
        (self.cost, self.cost_fn) = (units, None);
        self
    }

    /// Computes each request's cost. If that is an estimate, the handler can
    /// [settle](crate::Allowed::reservation) it.
    pub fn cost_fn(mut self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.cost_fn = Some(Arc::new(cost));
        self
    }

    /// Chooses each request's quota, algorithm and period included. `None` leaves the rule's own.
    pub fn quota_fn(mut self, quota: impl Fn(&Parts) -> Option<Quota> + Send + Sync + 'static) -> Self {
        self.quota_source = QuotaSource::Closure(Arc::new(quota));
        self.limit.key_quotas_mut().is_per_request = true;
        self
    }

    /// As [`quota_fn`](Self::quota_fn), with an async lookup.
    ///
    /// If the lookup fails or takes over [2 s](Self::lookup_timeout), the failure policy applies. Under the default, the
    /// key keeps the quota that this instance last got for it. If there is none, the rule's own is counted in this instance.
    pub fn quota_async_fn<Fut, E>(mut self, quota: impl Fn(&Parts) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Option<Quota>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.quota_source = QuotaSource::Lookup(Lookup::new(quota));
        self.limit.key_quotas_mut().is_per_request = true;
        self
    }

    /// When [`quota_async_fn`](Self::quota_async_fn) fails, counts the request as usual under the rule's
    /// own quota, in place of the failure policy. The failure is still logged and measured.
    pub fn fall_back_on_own_quota(mut self) -> Self {
        self.falls_back_on_own_quota = true;
        self
    }

    /// How long an async lookup of the key or the quota may take before it has failed. The default is 2 s.
    pub fn lookup_timeout(mut self, time: Duration) -> Self {
        self.lookup_timeout = time;
        self
    }

    /// Overrides the limiter's failure policy, as [`Limit::on_failure`] does.
    pub fn on_failure(mut self, policy: FailurePolicy) -> Self {
        self.limit = self.limit.on_failure(policy);
        self
    }

    /// Announces when a key has used these `percentages` of its limit, as [`Limit::notify_at`] does. A rule in shadow
    /// announces nothing.
    pub fn notify_at(mut self, percentages: impl IntoIterator<Item = u32>) -> Self {
        self.limit = self.limit.notify_at(percentages);
        self
    }

    /// Gives one key a quota of its own, which wins over any other.
    pub fn quota_for(mut self, key: Key, quota: Quota) -> Self {
        Arc::make_mut(&mut self.limit.key_quotas_mut().fixed).insert(key, quota);
        self
    }

    /// Lets a request that is over this limit wait for its turn, if that can come within `time`. Otherwise it gets
    /// 429 at once. Waiters are served in order, are charged nothing until their turn, and are
    /// [bounded](crate::LimiterBuilder::max_waiters).
    pub fn max_wait(mut self, time: Duration) -> Self {
        self.max_wait = time.min(Duration::from_secs(366 * 86_400));
        self
    }

    /// Leaves this rule out for the requests that `predicate` accepts.
    pub fn skip_if(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.skip_if = Some(Arc::new(predicate));
        self
    }

    /// Counts only the requests that end in one of these statuses, such as failed logins. With none,
    /// all count.
    ///
    /// Every request is charged first and refunded on any other status, so those in flight count, and
    /// parallel guesses cannot all pass.
    ///
    /// A gRPC call has the usual HTTP equivalent of its code, such as 401 for UNAUTHENTICATED. It is
    /// refunded when its trailers pass, and stays charged if they never do.
    pub fn count_statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        let statuses = Vec::from_iter(statuses);
        if statuses.is_empty() { self } else { self.count_statuses_if(|status| statuses.contains(&status)) }
    }

    /// As [`count_statuses`](Self::count_statuses), for the statuses that `counts` accepts, such as
    /// `|status| status.is_success()`. If it accepts none, none counts.
    pub fn count_statuses_if(mut self, counts: impl Fn(StatusCode) -> bool) -> Self {
        let earlier = self.counted_statuses.take().unwrap_or_default();
        let all = (100..1000).filter_map(|code| StatusCode::from_u16(code).ok());
        self.counted_statuses =
            Some(all.filter(|status| counts(*status) || earlier.contains(status)).collect());
        self
    }

    /// Whether it has a key, a quota and a cost, and nothing more.
    pub(super) fn is_plain(&self) -> bool {
        self.mode == Mode::Enforce
            && self.max_wait.is_zero()
            && self.counts_every_status()
            && self.limit.key_quotas().is_none()
            && self.cost_fn.is_none()
            && self.path_costs.is_none()
            && matches!(self.quota_source, QuotaSource::Own)
            && self.skip_if.is_none()
            && self.fair.tenant.is_none()
    }

    #[inline]
    pub(super) fn cost_of(&self, request: &Parts) -> u64 {
        match (&self.cost_fn, &self.path_costs) {
            (Some(cost), _) => cost(request),
            (None, Some(costs)) => costs.of(request, self.cost),
            (None, None) => self.cost,
        }
    }

    /// Whether the rule counts by an id that the gateway has to look up.
    pub(crate) fn uses_lookup(&self) -> bool {
        self.keys().any(KeyBy::has_plan_ids)
    }

    /// The quota that the caller's plan has for this limit.
    pub(super) fn planned_quota(&self, request: &Parts) -> Option<Quota> {
        Plan::of(request)?.quotas.get(self.limit.name()).copied()
    }

    pub(super) fn skips(&self, request: &Parts) -> bool {
        self.skip_if.as_ref().is_some_and(|skip| skip(request))
    }

    pub(super) fn counts_every_status(&self) -> bool {
        self.counted_statuses.is_none()
    }

    /// The statuses that the rule counts, unless it counts all.
    pub(super) fn counting(&self) -> Option<Counting> {
        self.counted_statuses.clone().map(|statuses| Counting { limit: self.limit.clone(), statuses })
    }

    /// The keys that have a quota of their own.
    pub(super) fn overrides(&self) -> impl Iterator<Item = (&Key, &Quota)> {
        self.limit.key_quotas().into_iter().flat_map(|quotas| quotas.fixed.iter())
    }

    /// The rule's own quota, and those of its overrides.
    pub(super) fn quotas(&self) -> impl Iterator<Item = Quota> {
        [self.limit.quota()].into_iter().chain(self.overrides().map(|(_, quota)| *quota))
    }

    /// Whether a request can get a quota that `is_wanted`.
    pub(super) fn can_have(&self, is_wanted: impl FnMut(Quota) -> bool) -> bool {
        let can_have_any = match self.quota_source {
            QuotaSource::Own => false,
            // A plan cannot turn slots into a rate.
            QuotaSource::Plan => !self.limit.quota().is_concurrent(),
            QuotaSource::Closure(_) | QuotaSource::Lookup(_) => true,
        };
        can_have_any || self.quotas().any(is_wanted)
    }

    /// Whether a request that lacks the key is counted by its address.
    pub(super) fn falls_back_on_address(&self) -> bool {
        self.missing_key == MissingKey::Ip && self.key.can_be_missing()
    }

    /// Whether `key` is of a kind that the rule's requests get.
    pub(super) fn can_give(&self, key: &Key) -> bool {
        self.key.can_give(key) || key.as_str().starts_with("ip:") && self.falls_back_on_address()
    }

    /// Whether the rule can leave out a request that its route matches.
    pub(super) fn can_skip(&self) -> bool {
        self.skip_if.is_some() || self.missing_key == MissingKey::Skip && self.needed().can_be_missing()
    }
}

/// What only the rules file can say.
#[cfg(feature = "toml")]
impl Rule {
    pub(crate) fn path_costs(mut self, costs: PathCosts) -> Self {
        self.path_costs = Some(Arc::new(costs));
        self
    }

    pub(crate) fn settled_by(mut self, source: CostSource) -> Self {
        self.cost_source = Some(source);
        self
    }

    /// Lets a plan give the rule a rate, if each of its keys is one customer's. `credentials` are what plans are looked up by.
    pub(crate) fn taking_plans(mut self, credentials: &[KeyBy]) -> Self {
        let is_credential =
            credentials.iter().any(|credential| credential.to_string() == self.key.to_string());
        if self.key.has_plan_ids() || is_credential {
            self.quota_source = QuotaSource::Plan;
        }
        self
    }
}

impl From<Limit> for Rule {
    fn from(limit: Limit) -> Self {
        Self {
            // The limit may be another rule's, whose quotas for keys stay with that.
            limit: limit.alone(),
            key: KeyBy::ip(),
            has_default_key: true,
            fair: Fair::default(),
            missing_key: MissingKey::Ip,
            mode: Mode::Enforce,
            cost: 1,
            cost_fn: None,
            path_costs: None,
            cost_source: None,
            quota_source: QuotaSource::Own,
            falls_back_on_own_quota: false,
            lookup_timeout: Duration::from_secs(2),
            max_wait: Duration::ZERO,
            skip_if: None,
            counted_statuses: None,
        }
    }
}

impl std::fmt::Debug for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { limit, key, mode, .. } = self;
        f.debug_struct("Rule")
            .field("limit", limit)
            .field("key", key)
            .field("mode", mode)
            .finish_non_exhaustive()
    }
}

type WeightFn = dyn Fn(&Parts) -> u32 + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Fair {
    pub(super) tenant: Option<KeyBy>,
    pub(super) weight_fn: Option<Arc<WeightFn>>,
}

impl Rule {
    /// Shares each key's budget among tenants, so that none can starve another. One tenant alone can use the whole rate, and
    /// those that want more than there is get it by their weights. `tenant` is what [`key`](Self::key) takes, and the key is then
    /// global unless you give one.
    ///
    /// The quota must be slots or a token bucket, which is the default here. Every made-up tenant gets a share, so
    /// authenticate first.
    ///
    /// ```
    /// # use tower_weir::{Key, KeyBy, Quota, Rule};
    /// #[derive(Clone)]
    /// struct Tenant { id: u64, seats: u32 }
    ///
    /// let provider = Rule::new("provider", Quota::per_minute(500_000))
    ///     .fair_by(KeyBy::extension(|tenant: &Tenant| Key::id(tenant.id)))
    ///     .weight_fn(|request| request.extensions.get::<Tenant>().map_or(1, |tenant| tenant.seats.clamp(1, 100)));
    /// ```
    pub fn fair_by(mut self, tenant: impl Into<KeyBy>) -> Self {
        if self.has_default_key {
            self.key = KeyBy::global();
        }
        (self.fair.tenant, self.limit) = (Some(tenant.into()), self.limit.into_pool());
        self
    }

    /// Computes the weight of each request's tenant, from 1 to 100. The default is 1. With any other, the request gets 503.
    pub fn weight_fn(mut self, weight: impl Fn(&Parts) -> u32 + Send + Sync + 'static) -> Self {
        self.fair.weight_fn = Some(Arc::new(weight));
        self
    }

    /// Gives one tenant a weight of its own, which wins over [`weight_fn`](Self::weight_fn).
    pub fn weight_for(mut self, tenant: Key, weight: u32) -> Self {
        Arc::make_mut(&mut self.limit.key_quotas_mut().weights).insert(tenant, weight);
        self
    }

    pub(super) fn weight_of(&self, tenant: &Key, request: &Parts) -> u32 {
        self.limit
            .fixed_weight(tenant)
            .or_else(|| self.fair.weight_fn.as_ref().map(|weight| weight(request)))
            .or_else(|| Plan::of(request).filter(|_| self.uses_lookup())?.weight)
            .unwrap_or(1)
    }

    /// Where the key is, and then any tenant.
    pub(super) fn keys(&self) -> impl Iterator<Item = &KeyBy> {
        std::iter::once(&self.key).chain(&self.fair.tenant)
    }

    /// The first of those that a request can lack, or else the key.
    pub(super) fn needed(&self) -> &KeyBy {
        self.keys().find(|key| key.can_be_missing()).unwrap_or(&self.key)
    }
}
