//! The keys that a person names, in the rules file or after a command.

use std::{collections::HashSet, net::IpAddr};

use ipnet::IpNet;

use super::{
    api::Rules,
    condition::{Condition, is_among},
    modes::Mode,
    route::Route,
    rule::Rule,
    set::{Routed, RuleSet},
};
use crate::{
    extract::{ClientIp, plain_host},
    model::{ConfigError, Key, Limit, quote},
};

impl Rule {
    pub(crate) fn has_tuple_key(&self) -> bool {
        self.key.is_tuple()
    }

    /// The keys that plain `values` can stand for: the rule's own, and the address it falls back on. The values may be
    /// secrets, so no error quotes them.
    pub(crate) fn read_keys(
        &self,
        paths: &HashSet<&str>,
        values: &[&str],
        client_ip: &ClientIp,
    ) -> Result<Vec<Key>, ConfigError> {
        let mut rest = values.iter().copied();
        let own = self.key.read(&mut rest, client_ip).filter(|_| rest.next().is_none());
        let fallback = match values {
            [only] if self.falls_back_on_address() => client_ip.read(only),
            _ => None,
        };
        let is_template =
            |value: &&str| paths.contains(value.trim()) || paths.is_empty() && value.trim().starts_with('/');
        let own = own.filter(|_| !self.key.has_route() || values.iter().any(is_template));
        let keys: Vec<Key> = own.into_iter().chain(fallback).collect();
        if keys.is_empty() && self.fair.tenant.is_some() {
            return Err(ConfigError::new(format!(
                "limit {} is a pool, which is keyed by {} and stands for all its tenants; to reach one tenant, give it a weight, or \
                 add a limit that has the tenant as its key",
                quote(self.limit.name()),
                self.key
            )));
        }
        if keys.is_empty() {
            return Err(ConfigError::new(format!(
                "limit {} is keyed by {}; give one plain value for each part, in order: one address such as \
                 203.0.113.7 for ip, one of its paths for route, and nothing for global",
                quote(self.limit.name()),
                self.key
            )));
        }
        Ok(keys)
    }
}

impl RuleSet {
    /// The name of a rule that stands in for the one at `index` in every request, or in every one from this `client`.
    fn always_replacing(&self, index: usize, client: Option<IpNet>) -> Option<&str> {
        let holds = |condition: &Condition| matches!((condition, client), (Condition::Clients(networks), Some(client)) if networks.contains(client));
        let other = self.rules.iter().find(|Routed { rule, route, replaces, .. }| {
            let is_everywhere =
                route.paths.is_none() && route.methods.is_none() && route.conditions.iter().all(holds);
            replaces.contains(&index) && is_everywhere && rule.mode == Mode::Enforce && !rule.can_skip()
        });
        other.map(|other| other.rule.limit.name())
    }
}

impl Route {
    pub(crate) fn path_set(&self) -> HashSet<&str> {
        self.paths.iter().flatten().map(String::as_str).collect()
    }
}

impl Rules {
    /// The counters that plain `values` stand for under the rule of this `name`.
    pub(crate) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
        let Routed { rule, route, .. } = &self.0.rules[self.0.index_of(name)?];
        let keys = rule.read_keys(&route.path_set(), values, self.client_ip())?;
        Ok(keys.into_iter().map(|key| (rule.limit.for_key(&key, None), key)).collect())
    }

    /// Why the rule of this `name` sees no request of `key`, which was typed as `values`, if it does not.
    pub(crate) fn blind_to(&self, name: &str, key: &Key, values: &[&str]) -> Option<String> {
        let index = self.0.index_of(name).ok()?;
        let Routed { rule, route, .. } = &self.0.rules[index];
        if rule.mode == Mode::Off {
            return Some("it is off".to_owned());
        }
        if let Some(other) = self.0.always_replacing(index, None) {
            return Some(format!("{} replaces it everywhere", quote(other)));
        }
        let leaves_out_host = |condition: &&Condition| match (condition, values) {
            (Condition::Hosts(names), [host]) if rule.key.is_host() && *key == Key::id(plain_host(host)) => {
                !is_among(&plain_host(host), names)
            }
            _ => false,
        };
        if let Some(condition) = route.conditions.iter().find(leaves_out_host) {
            return Some(format!("it needs {condition}"));
        }
        // An address that was typed says more than the network that it is counted with.
        let typed = Vec::from_iter(values.iter().filter_map(|value| value.trim().parse::<IpAddr>().ok()));
        key.networks().find_map(|network| {
            let exact = typed.iter().map(IpAddr::to_canonical).find(|address| network.contains(address));
            let client = exact.map_or(network, IpNet::from);
            let leaves_out = |condition: &&Condition| {
                matches!(condition, Condition::Clients(networks) if networks.overlapping(client).is_none())
            };
            let counted_as = self.client_ip().key(network.network());
            match route.conditions.iter().find(leaves_out) {
                _ if rule.can_give(key) && !counted_as.networks().eq([network]) => {
                    Some(format!("{network} is counted as {counted_as}"))
                }
                _ if self.0.exemptions.networks.contains(client) => Some(format!("{client} is exempt")),
                Some(condition) => Some(format!("it needs {condition}")),
                None => self.0.always_replacing(index, Some(client)).map(|other| format!("{} replaces it there", quote(other))), } })
    }

    /// Whether the rule of this `name` makes keys of the kind of `key`.
    pub(crate) fn can_give(&self, name: &str, key: &Key) -> bool {
        self.rule(name).ok().is_none_or(|rule| rule.can_give(key))
    }

    pub(crate) fn is_in_shadow(&self, name: &str) -> bool {
        self.rule(name).is_ok_and(|rule| rule.mode == Mode::Shadow)
    }
}
