//! Answers for the people who operate a set of rules.

use std::net::IpAddr;

use http::Method;

use super::{
    rule::{MissingKey, Mode, Rule},
    set::{Match, Set},
};
use crate::{
    error::ConfigError,
    key::Key,
    limit::{Limit, Scope},
    words::{self, quote},
};

pub(super) fn explain(set: &Set, method: &Method, path: &str) -> String {
    if let Some(pattern) = set.exemptions.pattern_for(path) {
        return format!("exempt: the path matches {pattern}, so no limit applies\n");
    }
    let matches = set.matches(method, path);
    let mut lines = Vec::new();
    for (place, entry) in set.entries.iter().enumerate() {
        let verdict = match matches.iter().find(|found| found.place == place) {
            Some(found) => matched(set, found, &matches),
            None if entry.rule.mode == Mode::Off => "does not apply: it is off".to_owned(),
            None if entry.route.covers(method).is_none() => {
                "does not apply: it is for other methods".to_owned()
            }
            None => "does not apply: it is for other paths".to_owned(),
        };
        lines.push(format!("{}: {verdict}\n", entry.rule.limit.name().escape_debug()));
    }
    if matches.is_empty() {
        lines.push("no limit applies\n".to_owned());
    }
    lines.extend(set.exemptions.networks.iter().map(|network| format!("exempt: clients in {network}\n")));
    if set.exemptions.preflights && method == Method::OPTIONS {
        lines.push("exempt: CORS preflights\n".to_owned());
    }
    lines.concat()
}

fn matched(set: &Set, found: &Match<'_>, matches: &[Match<'_>]) -> String {
    let rule = |found: &Match<'_>| &*set.entries[found.place].rule;
    let skippable = |rule: &Rule| rule.missing_key == MissingKey::Skip && rule.key.can_be_missing();
    let replacers = matches.iter().filter(|other| set.replaced_by(other).contains(&found.place));
    let applies = match replacers.map(rule).min_by_key(|rule| skippable(rule)) {
        Some(other) if !skippable(other) => {
            return format!("does not apply: {} replaces it", quote(other.limit.name()));
        }
        Some(other) => format!(
            "applies unless the request has {}, when {} replaces it",
            other.key,
            quote(other.limit.name())
        ),
        None if skippable(rule(found)) => format!("applies if the request has {}", rule(found).key),
        None => "applies".to_owned(),
    };
    let why = match found.pattern {
        Some(pattern) if found.beyond_doubt => format!("the path matches {pattern}"),
        Some(pattern) => format!("one reading of the request matches {pattern}"),
        None => "it covers every path".to_owned(),
    };
    format!("{applies}: {why} ({})", summary(rule(found)))
}

fn summary(rule: &Rule) -> String {
    let quota = rule.limit.quota();
    let mut facts = vec![format!("{quota} per {}", rule.key), quota.algorithm().to_string()];
    facts.extend(quota.algorithm().is_bucket().then(|| format!("burst {}", quota.burst())));
    facts.extend((rule.cost != 1).then(|| format!("cost {}", rule.cost)));
    facts.extend((rule.limit.scope() == Scope::Instance).then(|| "per instance".to_owned()));
    facts.extend((rule.mode == Mode::Shadow).then(|| "in shadow".to_owned()));
    facts.join(", ")
}

pub(super) fn counters(set: &Set, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
    let rules = || set.entries.iter().map(|entry| &entry.rule);
    let Some(rule) = rules().find(|rule| rule.limit.name() == name) else {
        return Err(words::unknown("limit", name, rules().map(|rule| rule.limit.name())));
    };
    let keys = rule.read_keys(values, &set.client_ip)?;
    Ok(keys.into_iter().map(|key| (rule.limit_for(&key, None), key)).collect())
}

impl Rule {
    #[cfg(feature = "toml")]
    pub(crate) fn has_tuple_key(&self) -> bool {
        self.key.is_tuple()
    }

    /// The keys that plain `values` can stand for: the rule's own, and the address it falls back on.
    pub(crate) fn read_keys(
        &self,
        values: &[&str],
        client_ip: &crate::extract::ClientIp,
    ) -> Result<Vec<Key>, ConfigError> {
        let ip_key = |text: &str| text.trim().parse::<IpAddr>().ok().map(|address| client_ip.key(address));
        let mut rest = values.iter().copied();
        let own = self.key.read(&mut rest, &ip_key).filter(|_| rest.next().is_none());
        let fallback = match values {
            [only] if self.missing_key == MissingKey::Ip && self.key.can_be_missing() => ip_key(only),
            _ => None,
        };
        let keys: Vec<Key> = own.into_iter().chain(fallback).collect();
        if keys.is_empty() {
            // The values may be secrets, so they are not quoted.
            return Err(ConfigError::new(format!(
                "limit {} is keyed by {}; give one plain value for each part, in order: an address such as \
                 203.0.113.7 for ip, the template for route, and nothing for global",
                quote(self.limit.name()),
                self.key
            )));
        }
        Ok(keys)
    }
}
