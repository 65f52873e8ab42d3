//! A named quota, and what happens around it.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use super::{
    error::{ConfigError, quote},
    identity::Series,
    key::Key,
    padding::Padding,
    policy::FailurePolicy,
    quota::{self, Algorithm, Bounds, MAX_UNITS, Quota},
};

const SLOT_TIMEOUT_MS: u32 = 15_000;

/// Where a limit is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Shared,
    Leased,
    Instance,
}

/// A named [`Quota`], with its failure policy and block time. Cheap to clone.
///
/// The name selects the counter: limits with equal names, algorithms and periods share each key's
/// budget, in every instance, and so do all billing periods of one name. A changed limit or burst keeps the usage.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{FailurePolicy, Limit};
/// let logins = Limit::new("login", "5/15min".parse()?)
///     .on_failure(FailurePolicy::Closed)
///     .block_for(Duration::from_secs(900))?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Limit {
    terms: Arc<Terms>,
    key_quotas: Option<Arc<KeyQuotas>>,
}

#[derive(Clone)]
#[repr(C)]
struct Terms {
    padding: Padding,
    name: Arc<Name>,
    quota: Quota,
    series: Series,
    on_failure: Option<FailurePolicy>,
    block_ms: u64,
    /// Whether it has `block_for`. This stays set for a try that must not start a block itself.
    records_blocks: bool,
    max_debt: Option<u64>,
    slot_timeout_ms: u32,
    scope: Scope,
    /// Whether its keys are pools that tenants share, which changes its default algorithm.
    is_pool: bool,
    /// The percentages of the quota at which the application is told.
    thresholds: Option<Arc<[u32]>>,
}

impl Limit {
    /// What a limit takes on the heap. Clones share that.
    pub(crate) const HEAP_SIZE: usize = size_of::<Terms>() + 16;

    /// A limit that is shared between instances and follows the limiter's failure policy.
    pub fn new(name: impl AsRef<str>, quota: Quota) -> Self {
        let name = name.as_ref();
        let terms = Terms {
            padding: Padding::default(),
            name: Arc::new(Name::new(name)),
            quota,
            series: Series::new(name, quota),
            on_failure: None,
            block_ms: 0,
            records_blocks: false,
            max_debt: None,
            slot_timeout_ms: SLOT_TIMEOUT_MS,
            scope: Scope::Shared,
            is_pool: false,
            thresholds: None,
        };
        Self { terms: Arc::new(terms), key_quotas: None }
    }

    /// The same limit with another quota, such as that of one customer's plan.
    #[must_use]
    pub fn with_quota(&self, quota: Quota) -> Self {
        // A rule's quotas for single keys win over a plan.
        let keep = |known: &KeyQuotas| Arc::new(KeyQuotas { is_per_request: false, ..known.clone() });
        Self { key_quotas: self.key_quotas().map(keep), ..self.alone().set_quota(quota) }
    }

    /// The limit without what a rule has added to it.
    #[inline]
    pub(crate) fn alone(&self) -> Self {
        Self { terms: self.terms.clone(), key_quotas: None }
    }

    /// Like [`alone`](Self::alone), but with a reference count of its own.
    pub(crate) fn deep_copy(&self) -> Self {
        Self { terms: Arc::new(Terms::clone(&self.terms)), key_quotas: None }
    }

    fn set_quota(mut self, quota: Quota) -> Self {
        let quota = if self.terms.is_pool { quota.as_pool() } else { quota };
        if quota != self.quota() {
            let terms = Arc::make_mut(&mut self.terms);
            terms.quota = quota;
            terms.series = terms.series.with_quota(quota);
        }
        self
    }

    /// Overrides the limiter's failure policy.
    #[must_use]
    pub fn on_failure(mut self, policy: FailurePolicy) -> Self {
        Arc::make_mut(&mut self.terms).on_failure = Some(policy);
        self
    }

    /// Once this limit denies a request that could have fitted, denies the key for `time`, on every
    /// instance. Denials never extend a block, and a change of the algorithm or the period does not end it.
    ///
    /// [`unblock`](crate::Limiter::unblock) lifts it. So does a request that was still in flight, if it is settled for
    /// less and that makes room for the request that was denied.
    ///
    /// # Errors
    ///
    /// If `time` is not from 1 ms to 366 days, or the limit is [leased](Self::leased).
    pub fn block_for(mut self, time: Duration) -> Result<Self, ConfigError> {
        let terms = Arc::make_mut(&mut self.terms);
        terms.block_ms = quota::whole_ms("block", time)?;
        terms.records_blocks = true;
        self.checked()
    }

    /// Forgives whatever a key has used beyond its burst or limit and these many `units` more. Such debt
    /// comes from settling above an estimate, and from lowering a quota. By default all of it is paid off.
    ///
    /// It matters most for the buckets, which can take very long to drain. In a window, what was used counts
    /// for a period at most anyway.
    #[must_use]
    pub fn max_debt(mut self, units: u64) -> Self {
        Arc::make_mut(&mut self.terms).max_debt = Some(units.min(MAX_UNITS));
        self
    }

    /// For [requests in flight](Quota::concurrent): how long the slots of an instance that has died stay taken. A
    /// live one renews its slots after half of this, and time in which Redis is unavailable does not count. The
    /// default is 15 s.
    ///
    /// # Errors
    ///
    /// If `time` is not from 100 ms to 1 hour.
    pub fn slot_timeout(self, time: Duration) -> Result<Self, ConfigError> {
        let ms = u32::try_from(time.as_millis()).ok().filter(|ms| (100..=3_600_000).contains(ms));
        let ms = ms.ok_or_else(|| {
            ConfigError::new(format!(
                "a slot timeout of {time:?} is out of range; use 100 ms to 1 hour, such as \"15s\""
            ))
        })?;
        Ok(self.with_slot_timeout_ms(ms))
    }

    /// Has [`on_threshold`](crate::LimiterBuilder::on_threshold) called when a key has used these `percentages` of its
    /// limit. One over 100 is reached in overage. 100 is also reached at the first refusal.
    ///
    /// Each is announced once in a billing period or a fixed window, for the whole fleet. Under any other rate, it is announced
    /// once in each period since the epoch. Slots and a limit of 0 have no thresholds.
    #[must_use]
    pub fn notify_at(mut self, percentages: impl IntoIterator<Item = u32>) -> Self {
        let in_order = std::collections::BTreeSet::from_iter(percentages);
        Arc::make_mut(&mut self.terms).thresholds =
            (!in_order.is_empty()).then(|| in_order.into_iter().collect());
        self
    }

    /// Counts in this instance's memory, before Redis is asked about the request's other limits.
    /// This replaces [`leased`](Self::leased).
    #[must_use]
    pub fn per_instance(mut self) -> Self {
        Arc::make_mut(&mut self.terms).scope = Scope::Instance;
        self
    }

    /// Lets a busy key pay Redis for many units in advance and spend them locally, so that its
    /// requests do not wait for Redis.
    ///
    /// No more is admitted than Redis granted, but an admission can come up to a second after its
    /// charge (a tenth of the period, if that is less).
    ///
    /// # Errors
    ///
    /// For a leaky bucket, requests in flight, credits and overage, and with [`block_for`](Self::block_for) or
    /// [`per_instance`](Self::per_instance).
    pub fn leased(mut self) -> Result<Self, ConfigError> {
        if self.scope() == Scope::Instance {
            return Err(no_lease("a per-instance limit", "it never asks Redis"));
        }
        Arc::make_mut(&mut self.terms).scope = Scope::Leased;
        self.checked()
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.terms.name.text
    }

    /// The quota.
    pub fn quota(&self) -> Quota {
        self.terms.quota
    }

    pub(crate) fn key_quotas(&self) -> Option<&KeyQuotas> {
        self.key_quotas.as_deref()
    }

    pub(crate) fn key_quotas_mut(&mut self) -> &mut KeyQuotas {
        Arc::make_mut(self.key_quotas.get_or_insert_default())
    }

    pub(crate) fn fixed_quota(&self, key: &Key) -> Option<Quota> {
        self.key_quotas()?.fixed.get(key).copied()
    }

    /// The limit for `key`, whose request would otherwise have the `chosen` quota.
    #[inline]
    pub(crate) fn for_key(&self, key: &Key, chosen: Option<Quota>) -> Self {
        let fixed = self.fixed_quota(key).map(|fixed| fixed.metered_as(chosen.unwrap_or(self.quota())));
        match fixed.or(chosen) {
            Some(quota) => self.alone().set_quota(quota),
            None => self.alone(),
        }
    }

    /// A leaky bucket with a shorter queue. To overflow that is no breach, so it starts no block, and others may fill the whole.
    pub(crate) fn with_queue_of_at_most(&self, units: u64) -> Self {
        let cut = self.quota().burst().saturating_sub(units);
        let (1.., Ok(shorter)) = (cut, self.quota().leaky_bucket(units)) else { return self.clone() };
        let mut limit = self.with_quota(shorter);
        let terms = Arc::make_mut(&mut limit.terms);
        (terms.block_ms, terms.max_debt) = (0, terms.max_debt.map(|debt| debt + cut));
        limit
    }

    pub(crate) fn into_pool(mut self) -> Self {
        Arc::make_mut(&mut self.terms).is_pool = true;
        let quota = self.quota();
        self.set_quota(quota)
    }

    pub(crate) fn is_pool(&self) -> bool {
        self.terms.is_pool
    }

    /// The limit whose counters hold what one `tenant` has of this one's.
    pub(super) fn of_tenant(&self, tenant: &Key) -> Self {
        let terms = Terms { series: self.series().of_tenant(tenant), ..Terms::clone(&self.terms) };
        Self { terms: Arc::new(terms), key_quotas: None }
    }

    /// The weight that a rule has given this `tenant`.
    pub(crate) fn fixed_weight(&self, tenant: &Key) -> Option<u32> {
        self.key_quotas()?.weights.get(tenant).copied()
    }

    pub(crate) fn with_slot_timeout_ms(mut self, ms: u32) -> Self {
        Arc::make_mut(&mut self.terms).slot_timeout_ms = ms;
        self
    }

    /// Whether the time for which slots stand has been set.
    pub(crate) fn has_slot_timeout(&self) -> bool {
        self.terms.slot_timeout_ms != SLOT_TIMEOUT_MS
    }

    /// Whether the limit is [counted in each instance](Self::per_instance).
    pub(crate) fn is_per_instance(&self) -> bool {
        self.scope() == Scope::Instance
    }

    /// One limit that stands for two on the same counter, with the stricter of each of their terms.
    pub(crate) fn stricter(&self, other: &Self) -> Self {
        let mut merged = self.with_quota(self.quota().stricter(other.quota()));
        if other.failure_policy() == Some(FailurePolicy::Closed) {
            merged = merged.on_failure(FailurePolicy::Closed);
        }
        if self.debt_cap() != other.debt_cap() {
            Arc::make_mut(&mut merged.terms).max_debt =
                self.debt_cap().zip(other.debt_cap()).map(|(a, b)| a.max(b));
        }
        if other.block_ms() > merged.block_ms() {
            let terms = Arc::make_mut(&mut merged.terms);
            terms.block_ms = other.block_ms();
            terms.records_blocks = true;
            // A limit that blocks cannot be leased.
            terms.scope = other.scope();
        }
        merged
    }

    /// Whether a store would treat the two alike.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.terms, &other.terms)
            || self.bounds() == other.bounds()
                && self.name() == other.name()
                && self.thresholds() == other.thresholds()
    }

    pub(crate) fn without_block(&self) -> Self {
        let mut limit = self.clone();
        if self.block_ms() > 0 {
            Arc::make_mut(&mut limit.terms).block_ms = 0;
        }
        limit
    }

    /// The nearest limit that a block holds under: without a lease, and with a counter.
    pub(crate) fn able_to_block(mut self) -> Self {
        if self.scope() == Scope::Leased {
            Arc::make_mut(&mut self.terms).scope = Scope::Shared;
        }
        if self.quota().is_unlimited() { self.set_quota(Quota::per_second(u32::MAX)) } else { self }
    }

    pub(crate) fn check_can_block(&self) -> Result<(), ConfigError> {
        let problem = match self.scope() {
            _ if self.quota().is_unlimited() => {
                "is unlimited, so it has no counter to block; give the key a quota, such as \"0/day\""
            }
            Scope::Leased => {
                "is leased, and instances that hold a lease would admit a blocked key; give the key a quota of 0"
            }
            Scope::Shared | Scope::Instance => return Ok(()),
        };
        Err(ConfigError::new(format!("limit {} {problem}", quote(self.name()))))
    }

    fn checked(self) -> Result<Self, ConfigError> {
        match self.scope() {
            Scope::Leased if self.quota().algorithm() == Algorithm::LeakyBucket => {
                Err(no_lease("leaky-bucket", "spacing requests evenly needs Redis to see each one"))
            }
            Scope::Leased if self.quota().is_concurrent() => Err(no_lease(
                "requests in flight",
                "a slot that one instance keeps in hand is lost to the others",
            )),
            Scope::Leased if self.quota().has_extras() => Err(no_lease(
                "credits or overage",
                "units that are bought ahead would be billed before they are used",
            )),
            Scope::Leased if self.block_ms() > 0 => {
                Err(no_lease("block_for", "instances that hold a lease would admit a blocked key"))
            }
            _ => Ok(self),
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn metric_keys(&self) -> &[std::sync::OnceLock<Box<metrics::Key>>] {
        &self.terms.name.metric_keys
    }

    pub(crate) fn series(&self) -> &Series {
        &self.terms.series
    }

    pub(crate) fn failure_policy(&self) -> Option<FailurePolicy> {
        self.terms.on_failure
    }

    #[inline]
    pub(crate) fn thresholds(&self) -> &[u32] {
        self.terms.thresholds.as_deref().unwrap_or_default()
    }

    pub(crate) fn block_ms(&self) -> u64 {
        self.terms.block_ms
    }

    pub(crate) fn records_blocks(&self) -> bool {
        self.terms.records_blocks
    }

    /// It can be upgraded for as long as any limit that is derived from this one exists.
    pub(crate) fn weak_name(&self) -> std::sync::Weak<Name> {
        Arc::downgrade(&self.terms.name)
    }

    pub(crate) fn debt_cap(&self) -> Option<u64> {
        self.terms.max_debt
    }

    /// All that a store needs to know of the limit.
    pub(crate) fn bounds(&self) -> Bounds {
        let Terms { quota, block_ms, max_debt, slot_timeout_ms, .. } = *self.terms;
        let debt_cap =
            max_debt.filter(|_| !quota.is_concurrent()).map(|debt| quota.ceiling().saturating_add(debt));
        Bounds { quota, block_ms, slot_timeout_ms, debt_cap }
    }

    pub(crate) fn scope(&self) -> Scope {
        self.terms.scope
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("name", &self.name())
            .field("quota", &self.quota())
            .field("on_failure", &self.failure_policy())
            .field("block_ms", &self.block_ms())
            .field("max_debt", &self.debt_cap())
            .field("scope", &self.scope())
            .finish()
    }
}

fn no_lease(other: &str, reason: &str) -> ConfigError {
    ConfigError::new(format!("a lease cannot go with {other}, because {reason}; remove one of the two"))
}

/// The quotas that a rule gives keys in place of its own. They travel with the rule's limit, so that a call that is
/// given that limit and a key finds the counter that the key's requests draw on.
#[derive(Clone, Default)]
pub(crate) struct KeyQuotas {
    pub(crate) fixed: Arc<HashMap<Key, Quota>>,
    /// The quota of any other key comes from its request.
    pub(crate) is_per_request: bool,
    /// The tenants that have a weight of their own.
    pub(crate) weights: Arc<HashMap<Key, u32>>,
}

/// It is shared with every limit that is derived from one, such as those of its plans.
pub(crate) struct Name {
    pub(crate) text: String,
    /// The series of `weir_decisions_total` that have this name, which are costly to make for each request.
    #[cfg(feature = "metrics")]
    pub(crate) metric_keys: [std::sync::OnceLock<Box<metrics::Key>>; 16],
}

impl Name {
    pub(super) fn new(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            #[cfg(feature = "metrics")]
            metric_keys: Default::default(),
        }
    }
}
