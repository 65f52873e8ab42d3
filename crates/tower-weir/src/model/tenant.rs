//! A charge on a pool that tenants share.

use super::{
    charge::{Charge, LookupState},
    error::{ConfigError, StoreError, StoreErrorKind, quote},
    identity::CounterId,
    key::Key,
    limit::{Limit, Scope},
    quota::{Algorithm, Quota},
    share::Statement,
};

const MAX_WEIGHT: u32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub(crate) key: Key,
    pub(crate) weight: u32,
    /// What it has of the pool is counted there.
    pub(crate) counter: CounterId,
    /// Set for its slots while the charge goes to Redis.
    pub(crate) statement: Option<Statement>,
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
        Self {
            tenant: Some(Box::new(Tenant { key: tenant.clone(), weight, counter, statement: None })),
            ..self
        }
    }

    /// Stands for whoever a denial is about: the tenant, or else the counter.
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
        Some(Self { cost: self.cost, is_waiting: self.is_waiting, ..charge })
    }
}

pub(super) fn invalid(limit: &Limit, problem: impl std::fmt::Display) -> LookupState {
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
