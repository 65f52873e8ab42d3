//! Every limit that a rules file stands for: its own, and those of Envoy's files.

#[cfg(feature = "envoy")]
use std::sync::Arc;
use std::{collections::BTreeMap, path::Path, time::SystemTime};

use tower_weir::{
    BoxError, Key, Limit, Limiter, Quota, Rules, StoreError,
    config::Config,
    internal::{self, PlanReader},
};

#[cfg(feature = "envoy")]
use crate::frontends::envoy;
use crate::plans::{self, Periods, StoredPlan};

pub(crate) struct Catalog {
    config: Config,
    /// The file's own.
    rules: Rules,
    plans: PlanReader,
    #[cfg(feature = "envoy")]
    envoy: Arc<envoy::Settings>,
    /// The limiter of the running process. A command has none, and makes its own.
    running: Option<Limiter>,
}

impl Catalog {
    pub(crate) fn load(file: &Path) -> Result<Self, BoxError> {
        let config = internal::load(file)?;
        #[cfg(feature = "envoy")]
        let envoy = Arc::new(envoy::Settings::read(&config, file, &mut Vec::new())?);
        Ok(Self::new(
            config,
            #[cfg(feature = "envoy")]
            envoy,
            None,
        ))
    }

    pub(crate) fn new(
        config: Config,
        #[cfg(feature = "envoy")] envoy: Arc<envoy::Settings>,
        running: Option<Limiter>,
    ) -> Self {
        let rules = config.rules();
        Self {
            #[cfg(feature = "envoy")]
            envoy,
            plans: PlanReader::new(&rules),
            rules,
            config,
            running,
        }
    }

    pub(crate) fn limits(&self) -> Vec<Limit> {
        let limits = internal::limits(&self.rules).cloned();
        #[cfg(feature = "envoy")]
        let limits = limits.chain(self.envoy.domains.limits());
        limits.collect()
    }

    pub(crate) fn limit(&self, name: &str) -> Result<Limit, BoxError> {
        let limits = self.limits();
        match limits.iter().find(|limit| limit.name() == name) {
            Some(limit) => Ok(limit.clone()),
            None => Err(internal::unknown_word("limit", name, limits.iter().map(Limit::name)).into()),
        }
    }

    /// The quota that the files give `key`.
    pub(crate) fn quota_of(&self, limit: &Limit, key: &Key) -> Quota {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(limit.name()) {
            return self.envoy.domains.quota_of(limit.name(), key).unwrap_or(limit.quota());
        }
        internal::quota_for(&self.rules, limit.name(), key).unwrap_or(limit.quota())
    }

    /// The `limit` with the quota that `key` has from its plan. If that is not known, it has the quota of the files.
    pub(crate) async fn with_plan(
        &self,
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<Limit, StoreError> {
        let plan = self.plan_of(limiter, limit, key).await?;
        Ok(limit.with_quota(plan.unwrap_or_else(|| self.quota_of(limit, key))))
    }

    /// The quota that `key` has when no live override applies, if that can be known.
    pub(crate) async fn plan_of(
        &self,
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<Option<Quota>, StoreError> {
        if !self.has_stored_plans(limit) {
            // An application's code can give any key a plan.
            let is_applications = self.is_own(limit) && !self.has_http_frontend();
            return Ok(
                (!is_applications && !self.has_unknown_plans(limit)).then(|| self.quota_of(limit, key))
            );
        }
        let plan = StoredPlan::read(limiter, limit, key).await?;
        Ok(plan.and_then(|plan| self.plans.quota_of(limit.name(), key, &plan.rate).ok()))
    }

    /// The `limit` with the quota of the `key`'s plan, and the periods of the key's invoices.
    pub(crate) async fn billing_of(
        &self,
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<(Limit, Periods), StoreError> {
        let mut stored = None;
        if self.has_stored_plans(limit) {
            stored = StoredPlan::read(limiter, limit, key).await?;
        }
        let planned =
            stored.as_ref().and_then(|plan| self.plans.quota_of(limit.name(), key, &plan.rate).ok());
        let quota = planned.unwrap_or_else(|| self.quota_of(limit, key));
        let limit = if internal::is_billing_period(quota) { limit.with_quota(quota) } else { limit.clone() };

        // A live override can have a billing day of its own.
        let in_force = internal::in_force(limiter, &limit, key).quota();
        let periods =
            stored.map(|plan| plan.periods).filter(|periods| periods.follows(in_force, SystemTime::now()));
        Ok((limit, periods.unwrap_or_else(|| Periods::of(in_force))))
    }

    /// If the seller's service knows `value` as a credential, the customer's key under each limit that counts by id.
    pub(crate) async fn customer_keys(&self, value: &str) -> Vec<(Limit, Key)> {
        let Ok(settings) = plans::Settings::read(&self.config, Vec::new()) else { return Vec::new() };
        let ids = plans::ids_of_credential(&settings, value).await;
        let plan = ids.and_then(|ids| self.plans.read(&ids, &BTreeMap::new(), None).ok());
        let keys = plan.iter().flat_map(|plan| self.plans.keys_by_id(plan));
        keys.map(|(limit, key)| (limit.clone(), key)).collect()
    }

    /// The limits under which a request can have this `key`.
    pub(crate) fn limits_for(&self, key: &Key) -> Vec<Limit> {
        let mut limits = self.limits();
        limits.retain(|limit| self.can_have(limit, key));
        limits
    }

    /// The keys that a person can mean by this `value`. Commas stand between the parts of a list of keys.
    pub(crate) fn keys_for(&self, value: &str) -> Vec<Key> {
        if let Ok(stored) = Key::from_stored(value) {
            return vec![stored];
        }
        let parts = Vec::from_iter(value.split(','));
        let mut keys = Vec::new();
        for limit in self.limits() {
            let counters =
                self.counters(limit.name(), &[value]).or_else(|_| self.counters(limit.name(), &parts));
            let mut found =
                Vec::from_iter(counters.unwrap_or_default().into_iter().rev().map(|(_, key)| key));
            if self.is_own(&limit) && !self.has_http_frontend() && !value.is_empty() {
                found.extend([Key::id(value), Key::secret(value)]);
            }
            for key in found {
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        }
        keys
    }

    /// A file without a frontend may stand for an application, whose code makes keys of any kind.
    fn can_have(&self, limit: &Limit, key: &Key) -> bool {
        !self.has_http_frontend() || internal::can_give(&self.rules, limit.name(), key)
    }

    fn has_http_frontend(&self) -> bool {
        self.has("upstream") || self.has("forward_auth")
    }

    /// Whether gateways store the rates that plans give the `limit`'s keys.
    pub(crate) fn has_stored_plans(&self, limit: &Limit) -> bool {
        self.plans.is_keyed_by_id(limit.name())
    }

    /// Whether plans can give the `limit`'s keys rates that are not stored.
    pub(crate) fn has_unknown_plans(&self, limit: &Limit) -> bool {
        self.plans.takes_rates(limit.name()) && !self.has_stored_plans(limit)
    }

    /// The counters that plain `values` can stand for.
    pub(crate) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, BoxError> {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(name) {
            return Ok(vec![self.envoy.domains.counter(name, values)?]);
        }
        Ok(internal::counters(&self.rules, name, values)?)
    }

    /// What a plain `value` looks like, if that is not one key.
    pub(crate) fn doubt(&self, value: &str) -> Option<&'static str> {
        internal::doubt(&self.rules, value)
    }

    /// Why the `limit` sees no request of `key`, which was typed as `values`, if it does not.
    pub(crate) fn blind_to(&self, limit: &Limit, key: &Key, values: &[&str]) -> Option<String> {
        if !self.can_have(limit, key) {
            return Some("it has keys of another kind".to_owned());
        }
        internal::blind_to(&self.rules, limit.name(), key, values)
    }

    #[cfg_attr(not(feature = "envoy"), allow(unused_variables))]
    pub(crate) fn is_in_shadow(&self, limit: &Limit, key: &Key) -> bool {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(limit.name()) {
            return self.envoy.is_in_shadow(limit.name(), key);
        }
        internal::is_in_shadow(&self.rules, limit.name())
    }

    /// Whether the file has this key of the gateway's.
    pub(crate) fn has(&self, key: &str) -> bool {
        internal::setting(&self.config, key, |_| Ok::<_, String>(())) != Ok(None)
    }

    /// Whether a frontend that never sees a request end applies the `limit`.
    pub(crate) fn cannot_hold_slots(&self, limit: &Limit) -> bool {
        self.has("forward_auth") || !self.is_own(limit)
    }

    /// Whether the `limit` is the file's, and not one of Envoy's.
    pub(crate) fn is_own(&self, limit: &Limit) -> bool {
        internal::limits(&self.rules).any(|own| own.name() == limit.name())
    }

    /// A limiter on the file's Redis.
    pub(crate) fn limiter(&self) -> Result<Limiter, BoxError> {
        if let Some(running) = &self.running {
            return Ok(running.clone());
        }
        if !internal::uses_redis(&self.config) {
            return Err("the limits are counted in each gateway's memory, which this command cannot reach; it needs a [store]".into());
        }
        Ok(internal::limiter_for_command(&self.config)?)
    }
}
