//! Every limit that a rules file stands for: its own, and those of Envoy's files.

use std::path::Path;

use tower_weir::{BoxError, Key, Limit, Limiter, Quota, Rules, config::Config, internal};

#[cfg(feature = "envoy")]
use crate::doors::envoy;

pub(super) struct Catalog {
    config: Config,
    /// The file's own.
    rules: Rules,
    #[cfg(feature = "envoy")]
    domains: envoy::Domains,
}

impl Catalog {
    pub(super) fn load(file: &Path) -> Result<Self, BoxError> {
        let config = Config::load(file)?;
        Ok(Self {
            #[cfg(feature = "envoy")]
            domains: envoy::load_domains(&config, file, &mut Vec::new())?.unwrap_or_default(),
            rules: config.rules(),
            config,
        })
    }

    pub(super) fn limits(&self) -> Vec<Limit> {
        let limits = internal::limits(&self.rules).cloned();
        #[cfg(feature = "envoy")]
        let limits = limits.chain(self.domains.limits());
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
        if self.domains.has(limit.name()) {
            return self.domains.quota_of(limit.name(), key).unwrap_or(limit.quota());
        }
        internal::quota_for(&self.rules, limit.name(), key).unwrap_or(limit.quota())
    }

    /// The counters that plain `values` can stand for.
    pub(super) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, BoxError> {
        #[cfg(feature = "envoy")]
        if self.domains.has(name) {
            return Ok(vec![self.domains.counter(name, values)?]);
        }
        Ok(internal::counters(&self.rules, name, values)?)
    }

    /// A limiter on the file's Redis.
    pub(super) fn limiter(&self) -> Result<Limiter, BoxError> {
        if !internal::uses_redis(&self.config) {
            return Err("the limits are counted in each gateway's memory, which this command cannot reach; it needs a [store]".into());
        }
        Ok(internal::limiter_for_command(&self.config)?)
    }
}
