//! Every limit that a rules file stands for: its own, and those of Envoy's files.

use std::path::Path;

use tower_weir::{BoxError, Key, Limit, Limiter, Quota, Rule, Rules, config::Config};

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
        let limits = self.rules.limits().cloned();
        #[cfg(feature = "envoy")]
        let limits = limits.chain(self.domains.limits());
        limits.collect()
    }

    /// The limit of this `name`. The library's error suggests the nearest.
    pub(super) fn limit(&self, name: &str) -> Result<Limit, BoxError> {
        let all =
            self.limits().into_iter().map(Rule::from).fold(Rules::builder(), |rules, rule| rules.rule(rule));
        Ok(all.build()?.limit_for(name, &Key::global())?)
    }

    /// The quota that the files give `key`.
    pub(super) fn quota_of(&self, limit: &Limit, key: &Key) -> Quota {
        #[cfg(feature = "envoy")]
        if self.domains.has(limit.name()) {
            return self.domains.quota_of(limit.name(), key).unwrap_or(limit.quota());
        }
        self.rules.limit_for(limit.name(), key).map_or(limit.quota(), |limit| limit.quota())
    }

    /// The counters that plain `values` can stand for.
    pub(super) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, BoxError> {
        #[cfg(feature = "envoy")]
        if self.domains.has(name) {
            return Ok(vec![self.domains.counter(name, values)?]);
        }
        Ok(self.rules.counters(name, values)?)
    }

    /// A limiter on the file's Redis.
    pub(super) fn limiter(&self) -> Result<Limiter, BoxError> {
        if !self.config.uses_redis() {
            return Err("the limits are counted in each gateway's memory, which this command cannot reach; it needs a [store]".into());
        }
        Ok(self.config.limiter()?)
    }
}
