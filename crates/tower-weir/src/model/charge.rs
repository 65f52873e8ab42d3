//! One limit's part in a request.

use std::time::SystemTime;

use smallvec::SmallVec;

use super::{
    clock::since_epoch,
    error::{ConfigError, StoreError, StoreErrorKind, quote},
    identity::CounterId,
    key::Key,
    limit::{Limit, Scope},
    once::OnceId,
    quota::{Algorithm, MAX_UNITS, Quota},
};

/// What one request costs one key under one limit, for [`check_all`](crate::Limiter::check_all)
/// and [`reserve_all`](crate::Limiter::reserve_all).
#[derive(Clone, Debug)]
pub struct Charge {
    pub(crate) limit: Limit,
    pub(crate) key: Key,
    pub(crate) cost: u64,
    pub(crate) counter: CounterId,
    pub(crate) lookup: LookupState,
    /// Set for units that are recorded or refunded later than they were used.
    pub(crate) made: Option<Box<Made>>,
    /// Set if the key is a pool that tenants share.
    pub(crate) tenant: Option<Box<Tenant>>,
    /// Set if a repeat of this record or refund must change nothing.
    pub(crate) once: Option<Box<OnceId>>,
}

/// When units were used, in milliseconds since the epoch. Both times are in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Made {
    pub(crate) first: u64,
    pub(crate) last: u64,
}

impl Made {
    pub(crate) fn at(time: u64) -> Self {
        Self { first: time, last: time }
    }
}

/// What came of a rule's async lookups for a charge.
#[derive(Clone, Debug)]
pub(crate) enum LookupState {
    Unneeded,
    /// The quota comes from a request, and the caller had none to give. The charge has its rule's own.
    WithoutRequest,
    FoundQuota,
    /// The charge has the client's address in place of its key, and goes to its failure policy.
    KeyFailed(StoreError),
    /// The charge has the client's address in place of its tenant.
    TenantFailed(StoreError),
    /// The charge has its rule's own quota, and goes to its failure policy.
    QuotaFailed(StoreError),
    /// A lookup failed, but the counter and its quota are known all the same.
    QuotaRecalled(StoreError),
    /// The limit cannot take the charge, so it is refused.
    Invalid(StoreError),
}

impl LookupState {
    /// Whether the key or the quota is only a guess.
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self, Self::KeyFailed(_) | Self::TenantFailed(_) | Self::QuotaFailed(_))
    }

    pub(crate) fn error(&self) -> Option<&StoreError> {
        match self {
            Self::Unneeded | Self::WithoutRequest | Self::FoundQuota => None,
            Self::KeyFailed(error)
            | Self::TenantFailed(error)
            | Self::QuotaFailed(error)
            | Self::QuotaRecalled(error)
            | Self::Invalid(error) => Some(error),
        }
    }
}

/// The charges of one request.
pub(crate) type Charges = SmallVec<[Charge; 1]>;

impl Charge {
    /// A charge of one unit.
    pub fn new(limit: &Limit, key: &Key) -> Self {
        let is_unknown =
            limit.key_quotas().is_some_and(|quotas| quotas.is_per_request && !quotas.fixed.contains_key(key));
        let lookup = if is_unknown { LookupState::WithoutRequest } else { LookupState::Unneeded };
        Self { lookup, ..Self::of(limit.for_key(key, None), key.clone()) }
    }

    /// Sets the cost. A cost of 0 charges nothing, and is denied only while the key is in debt or
    /// blocked.
    #[must_use]
    #[inline]
    pub fn cost(mut self, units: u64) -> Self {
        self.cost = units.min(MAX_UNITS);
        self
    }

    /// Says when the units were used, for [`record`](crate::Limiter::record) and [`refund`](crate::Limiter::refund) from a
    /// queue or another process. They go to the billing period that held this `time`. Under any other quota they count now,
    /// unless their period has passed.
    #[must_use]
    pub fn made_at(self, time: SystemTime) -> Self {
        self.made(Some(Made::at(since_epoch(time))))
    }

    /// Makes a [`record`](crate::Limiter::record) or a [`refund`](crate::Limiter::refund) safe to repeat. For 7 days,
    /// another with the same `id`, limit name, key and direction changes nothing. If that one has other units, it is an
    /// error. A check or a reservation that has an id is refused.
    ///
    /// ```
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::StoreError> {
    /// # let limiter = Limiter::in_memory();
    /// let (tokens, key) = (Limit::new("tokens", Quota::per_day(1000)), Key::id("acme"));
    /// let event = || [Charge::new(&tokens, &key).cost(100).once("event-17")];
    ///
    /// limiter.record(event()).await?;
    /// assert_eq!(limiter.record(event()).await?[0].used(), 100);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn once(self, id: impl std::fmt::Display) -> Self {
        Self { once: Some(Box::new(OnceId::new(&id.to_string()))), ..self }
    }

    pub(crate) fn made(self, made: Option<Made>) -> Self {
        Self { made: made.map(Box::new), ..self }
    }

    #[inline(always)]
    pub(crate) fn of(limit: Limit, key: Key) -> Self {
        Self {
            counter: limit.series().counter_id(&key, limit.is_per_instance()),
            limit,
            key,
            cost: 1,
            lookup: LookupState::Unneeded,
            made: None,
            tenant: None,
            once: None,
        }
    }

    /// The same charge under another `limit`, which may have another counter.
    pub(crate) fn under(self, limit: Limit) -> Self {
        let Self { key, cost, lookup, made, tenant, once, .. } = self;
        let charge = Self { cost, lookup, made, once, tenant: tenant.clone(), ..Self::of(limit, key) };
        match tenant {
            Some(tenant) => charge.fair_to(&tenant.key, tenant.weight),
            None => charge,
        }
    }

    /// The same charge under the `quota` that its key is known to have, so that a failure to look one up does not matter.
    pub(crate) fn with_known_quota(mut self, quota: Quota) -> Self {
        self.lookup = match self.lookup {
            LookupState::QuotaFailed(error) => LookupState::QuotaRecalled(error),
            LookupState::WithoutRequest => LookupState::Unneeded,
            other => other,
        };
        let limit = self.limit.with_quota(quota);
        self.under(limit)
    }

    /// Fails unless this is certain to be the counter that the key's requests draw on.
    pub(crate) fn check_counter(&self) -> Result<(), StoreError> {
        if let LookupState::WithoutRequest = self.lookup {
            let problem = format!(
                "limit {} gets each key's quota from its request, so the key's counter is not known; give \
                 `rule.limit().with_quota(plan)`, or give the request to `RateLimitLayer::peek` or `reset`",
                quote(self.limit.name())
            );
            return Err(StoreError::new(StoreErrorKind::Lookup, problem));
        }
        self.lookup.error().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn quota(&self) -> Quota {
        self.limit.quota()
    }

    /// Whether the two draw on one counter, so that a decision must make one charge of them.
    pub(crate) fn shares_counter_with(&self, other: &Self) -> bool {
        self.counter == other.counter && !self.quota().is_unlimited() && !other.quota().is_unlimited()
    }

    /// One charge for two on the same counter, under the stricter terms of each.
    pub(crate) fn merged_with(mut self, other: &Self) -> Self {
        if self.asker() != other.asker() {
            self.lookup =
                invalid(&self.limit, "one request charges a pool for two tenants; make a request for each");
        }
        self.limit = self.limit.stricter(&other.limit);
        self.once = self.once.or_else(|| other.once.clone());
        let cost = self.cost + other.cost;
        self.cost(cost)
    }
}

const MAX_WEIGHT: u32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub(crate) key: Key,
    pub(crate) weight: u32,
    /// What it has of the pool is counted there.
    pub(crate) counter: CounterId,
}

impl Charge {
    /// Makes the charge's key a pool that tenants share, and charges it for this `tenant`. One tenant alone can use the whole
    /// rate, and those that want more than there is get it by their `weight`, from 1 to 100.
    ///
    /// The quota must be a token bucket or slots. A rate that names no algorithm is counted as a bucket here, so give
    /// [`Quota::token_bucket`] if other calls are to reach the pool too. A charge that cannot be fair is refused as
    /// unavailable, with an error that names the fix.
    ///
    /// ```
    /// # use tower_weir::{Charge, Key, Limit, Limiter};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// # let limiter = Limiter::in_memory();
    /// let provider = Limit::new("provider", "1000/h token-bucket".parse()?);
    /// let ask = |tenant, cost| limiter.check_all([Charge::new(&provider, &Key::global()).fair_to(&Key::id(tenant), 1).cost(cost)]);
    ///
    /// ask("loud", 600).await?;
    /// assert!(ask("loud", 1).await.is_err() && ask("quiet", 300).await.is_ok());
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn fair_to(mut self, tenant: &Key, weight: u32) -> Self {
        if self.quota() != self.quota().as_pool() {
            self.limit = self.limit.with_quota(self.quota().as_pool());
            self.counter = self.limit.series().counter_id(&self.key, self.limit.is_per_instance());
        }
        self.lookup =
            match (check_weight(weight).and_then(|()| self.limit.check_pool(self.quota())), self.lookup) {
                (Err(error), _) => invalid(&self.limit, error),
                (Ok(()), LookupState::Invalid(_)) if self.tenant.is_some() => LookupState::Unneeded,
                (Ok(()), lookup) => lookup,
            };
        let counter = self.limit.series().tenant_id(tenant, &self.key, self.limit.is_per_instance());
        Self { tenant: Some(Box::new(Tenant { key: tenant.clone(), weight, counter })), ..self }
    }

    /// The counter that a denial is about: the tenant's if there is one, and otherwise the key's.
    #[inline]
    pub(crate) fn asker(&self) -> CounterId {
        self.tenant.as_ref().map_or(self.counter, |tenant| tenant.counter)
    }

    pub(crate) fn weight(&self) -> u32 {
        self.tenant.as_ref().map_or(0, |tenant| tenant.weight)
    }

    /// The same cost on the tenant's counter alone.
    pub(crate) fn of_tenant(&self) -> Option<Self> {
        let charge = Self::of(self.limit.of_tenant(&self.tenant.as_ref()?.key), self.key.clone());
        Some(Self { cost: self.cost, ..charge })
    }
}

pub(crate) fn invalid(limit: &Limit, problem: impl std::fmt::Display) -> LookupState {
    LookupState::Invalid(StoreError::new(
        StoreErrorKind::Invalid,
        format!("limit {}: {problem}", quote(limit.name())),
    ))
}

pub(crate) fn check_weight(weight: u32) -> Result<(), ConfigError> {
    match weight {
        1..=MAX_WEIGHT => Ok(()),
        _ => Err(ConfigError::new(format!(
            "a weight of {weight} is out of range; use a whole number from 1 to {MAX_WEIGHT}"
        ))),
    }
}

impl Quota {
    /// A pool's default algorithm is the token bucket.
    pub(crate) fn as_pool(self) -> Self {
        match self.algorithm() {
            Algorithm::SlidingWindow => self.with_algorithm(Algorithm::TokenBucket).unwrap_or(self),
            _ => self,
        }
    }
}

impl Limit {
    /// Fails unless tenants can share this limit under that `quota`.
    pub(crate) fn check_pool(&self, quota: Quota) -> Result<(), ConfigError> {
        let can_be_shared =
            matches!(quota.as_pool().algorithm(), Algorithm::TokenBucket | Algorithm::Concurrent);
        Err(ConfigError::new(if !can_be_shared && !quota.is_unlimited() {
            format!("tenants cannot share \"{quota}\" fairly; {NEEDS_A_POOL}")
        } else if self.scope() == Scope::Leased {
            "a fair limit cannot be leased, as Redis must see each tenant's requests; remove one of the two"
                .to_owned()
        } else if self.block_ms() > 0 {
            "`block_for` would block every tenant for one's flood; move it to a limit that has the tenant as its key".to_owned()
        } else {
            return Ok(());
        }))
    }
}

pub(crate) const NEEDS_A_POOL: &str =
    r#"use a token bucket such as "100/min burst 50", or slots such as "40 concurrent""#;
