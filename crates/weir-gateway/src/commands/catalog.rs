//! Every limit that a rules file stands for: its own, and those of Envoy's files.

use std::path::Path;

use tower_weir::{
    BoxError, Key, Limit, Limiter, Quota, Rules, StoreError,
    config::Config,
    internal::{self, PlanReader},
};

#[cfg(feature = "envoy")]
use crate::frontends::envoy;
use crate::plans::stored_rate;

pub(super) struct Catalog {
    config: Config,
    /// The file's own.
    rules: Rules,
    plans: PlanReader,
    #[cfg(feature = "envoy")]
    envoy: envoy::Settings,
}

impl Catalog {
    pub(super) fn load(file: &Path) -> Result<Self, BoxError> {
        let config = internal::load(file)?;
        Ok(Self {
            #[cfg(feature = "envoy")]
            envoy: envoy::Settings::read(&config, file, &mut Vec::new())?,
            rules: config.rules(),
            plans: PlanReader::new(&config.rules()),
            config,
        })
    }

    pub(super) fn limits(&self) -> Vec<Limit> {
        let limits = internal::limits(&self.rules).cloned();
        #[cfg(feature = "envoy")]
        let limits = limits.chain(self.envoy.domains.limits());
        limits.collect()
    }

    pub(super) fn limit(&self, name: &str) -> Result<Limit, BoxError> {
        let limits = self.limits();
        match limits.iter().find(|limit| limit.name() == name) {
            Some(limit) => Ok(limit.clone()),
            None => Err(internal::unknown_word("limit", name, limits.iter().map(Limit::name)).into()),
        }
    }

    /// The quota that the files give `key`.
    pub(super) fn quota_of(&self, limit: &Limit, key: &Key) -> Quota {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(limit.name()) {
            return self.envoy.domains.quota_of(limit.name(), key).unwrap_or(limit.quota());
        }
        internal::quota_for(&self.rules, limit.name(), key).unwrap_or(limit.quota())
    }

    /// The `limit` with the quota that `key` has from the files, or from the plan that a gateway last looked up for it.
    pub(super) async fn with_plan(
        &self,
        limiter: &Limiter,
        limit: &Limit,
        key: &Key,
    ) -> Result<Limit, StoreError> {
        let rate = if self.has_stored_plans(limit) { stored_rate(limiter, limit, key).await? } else { None };
        let planned = rate.and_then(|rate| self.plans.quota_of(limit.name(), key, &rate).ok());
        Ok(limit.with_quota(planned.unwrap_or_else(|| self.quota_of(limit, key))))
    }

    /// Whether gateways store the rates that plans give the `limit`'s keys.
    pub(super) fn has_stored_plans(&self, limit: &Limit) -> bool {
        self.plans.is_keyed_by_id(limit.name())
    }

    /// Whether plans can give the `limit`'s keys rates that are not stored.
    pub(super) fn has_unknown_plans(&self, limit: &Limit) -> bool {
        self.plans.takes_rates(limit.name()) && !self.has_stored_plans(limit)
    }

    /// The counters that plain `values` can stand for.
    pub(super) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, BoxError> {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(name) {
            return Ok(vec![self.envoy.domains.counter(name, values)?]);
        }
        Ok(internal::counters(&self.rules, name, values)?)
    }

    /// What a plain `value` looks like, if that is not one key.
    pub(super) fn doubt(&self, value: &str) -> Option<&'static str> {
        internal::doubt(&self.rules, value)
    }

    /// Why the `limit` sees no request of `key`, which was typed as `values`, if it does not.
    pub(super) fn blind_to(&self, limit: &Limit, key: &Key, values: &[&str]) -> Option<String> {
        // A file without a frontend may stand for an application, whose code makes keys of any kind.
        if (self.has("upstream") || self.has("forward_auth"))
            && !internal::can_give(&self.rules, limit.name(), key)
        {
            return Some("it has keys of another kind".to_owned());
        }
        internal::blind_to(&self.rules, limit.name(), key, values)
    }

    #[cfg_attr(not(feature = "envoy"), allow(unused_variables))]
    pub(super) fn is_in_shadow(&self, limit: &Limit, key: &Key) -> bool {
        #[cfg(feature = "envoy")]
        if self.envoy.domains.has(limit.name()) {
            return self.envoy.is_in_shadow(limit.name(), key);
        }
        internal::is_in_shadow(&self.rules, limit.name())
    }

    /// Whether the file has this key of the gateway's.
    pub(super) fn has(&self, key: &str) -> bool {
        internal::setting(&self.config, key, |_| Ok::<_, String>(())) != Ok(None)
    }

    /// Whether a frontend that never sees a request end applies the `limit`.
    pub(super) fn cannot_hold_slots(&self, limit: &Limit) -> bool {
        self.has("forward_auth") || !self.is_own(limit)
    }

    /// Whether the `limit` is the file's, and not one of Envoy's.
    pub(super) fn is_own(&self, limit: &Limit) -> bool {
        internal::limits(&self.rules).any(|own| own.name() == limit.name())
    }

    /// A limiter on the file's Redis.
    pub(super) fn limiter(&self) -> Result<Limiter, BoxError> {
        if !internal::uses_redis(&self.config) {
            return Err("the limits are counted in each gateway's memory, which this command cannot reach; it needs a [store]".into());
        }
        Ok(internal::limiter_for_command(&self.config)?)
    }
}
