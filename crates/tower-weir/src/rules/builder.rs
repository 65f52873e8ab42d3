use std::{collections::HashMap, sync::Arc};

use http::request::Parts;

use super::{
    Rules,
    path::Pattern,
    route::Route,
    rule::Rule,
    set::{Entry, Set},
    style::{HeaderStyle, Styles},
};
use crate::{
    error::ConfigError,
    extract::{ClientIp, parse_networks},
    words::{self, quote},
};

/// Gathers [`Rules`]. Mistakes are reported by [`build`](Self::build).
#[derive(Debug, Default)]
#[must_use]
pub struct RulesBuilder {
    set: Set,
    /// The first mistake.
    error: Option<ConfigError>,
}

/// A mistake in how rules refer to each other, and the place of the rule that makes it.
#[cfg_attr(not(feature = "toml"), allow(dead_code))]
pub(crate) enum Mistake {
    Name(usize, ConfigError),
    Replaces(usize, ConfigError),
}

impl RulesBuilder {
    /// Adds a rule for every request.
    pub fn rule(self, rule: Rule) -> Self {
        self.route(Route::any(), rule)
    }

    /// Adds a rule for the requests that match `route`.
    pub fn route(self, route: impl Into<Route>, rule: Rule) -> Self {
        let route = route.into();
        self.attempt(|set| {
            if route.paths.as_ref().is_some_and(Vec::is_empty) || route.methods.as_ref().is_some_and(Vec::is_empty) {
                let name = quote(rule.limit.name());
                return Err(ConfigError::new(format!(
                    "limit {name} has an empty list of paths or methods, so nothing matches; leave the list out to match all"
                )));
            }
            match &route.paths {
                Some(paths) => add_paths(&mut set.paths, set.entries.len(), paths)?,
                None => set.everywhere.push(set.entries.len()),
            }
            set.entries.push(Entry { rule: Arc::new(rule), route, replaces: Vec::new() });
            Ok(())
        })
    }

    /// Exempts the paths that match one of these patterns both as sent and in normal form. An exempt
    /// request is seen by no rule, and never waits for Redis.
    pub fn exempt_paths(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.attempt(|set| add_paths(&mut set.exemptions.paths, 0, patterns))
    }

    /// Exempts the clients in these networks, written as `"192.0.2.0/24"` or as single addresses.
    pub fn exempt_ips(self, networks: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.attempt(|set| parse_networks(networks).map(|networks| set.exemptions.networks.extend(networks)))
    }

    /// Exempts CORS preflights. Anybody can send one, so they must be cheap to answer.
    pub fn exempt_preflights(mut self) -> Self {
        self.set.exemptions.preflights = true;
        self
    }

    /// Exempts the requests that `predicate` accepts.
    pub fn exempt_if(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.set.exemptions.predicates.push(Arc::new(predicate));
        self
    }

    /// How to find the client's address. The default trusts no proxy.
    pub fn client_ip(mut self, client_ip: ClientIp) -> Self {
        self.set.client_ip = client_ip;
        self
    }

    /// Which headers to send: one draft, with or without `XRateLimit`. The default is `Draft6`.
    pub fn headers(self, styles: impl IntoIterator<Item = HeaderStyle>) -> Self {
        self.attempt(|set| Styles::new(&Vec::from_iter(styles)).map(|styles| set.styles = styles))
    }

    /// Checks the rules.
    ///
    /// # Errors
    ///
    /// For a malformed pattern or network, header styles that clash, a name that is used twice, and
    /// replacements that name no rule or go in a circle.
    pub fn build(self) -> Result<Rules, ConfigError> {
        self.checked()?.link().map_err(|(Mistake::Name(_, error) | Mistake::Replaces(_, error))| error)
    }

    /// Reports the mistake that has been made so far, if any.
    pub(crate) fn checked(mut self) -> Result<Self, ConfigError> {
        self.error.take().map_or(Ok(self), Err)
    }

    pub(crate) fn link(self) -> Result<Rules, Mistake> {
        let mut set = self.set;
        let replaces = resolve_names(&set.entries)?;
        if let Some(place) = in_a_circle(&replaces) {
            let name = quote(set.entries[place].rule.limit.name());
            let problem =
                format!("limit {name} replaces itself, directly or through others; remove one `replaces`");
            return Err(Mistake::Replaces(place, ConfigError::new(problem)));
        }
        set.entries.iter_mut().zip(replaces).for_each(|(entry, replaces)| entry.replaces = replaces);
        Ok(Rules(Arc::new(set)))
    }

    fn attempt(mut self, change: impl FnOnce(&mut Set) -> Result<(), ConfigError>) -> Self {
        if self.error.is_none() {
            self.error = change(&mut self.set).err();
        }
        self
    }
}

/// One rule on its own can be wrong in no way.
impl From<Rule> for Rules {
    fn from(rule: Rule) -> Self {
        Self(Arc::new(RulesBuilder::default().rule(rule).set))
    }
}

fn add_paths(
    paths: &mut super::path::Paths,
    owner: usize,
    patterns: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<(), ConfigError> {
    patterns
        .into_iter()
        .try_for_each(|text| Pattern::parse(text.as_ref()).map(|pattern| paths.add(owner, &pattern)))
}

/// For each entry, the places of those that it replaces.
fn resolve_names(entries: &[Entry]) -> Result<Vec<Vec<usize>>, Mistake> {
    let names = || entries.iter().map(|entry| entry.rule.limit.name());
    let mut places = HashMap::new();
    for (place, name) in names().enumerate() {
        if places.insert(name, place).is_some() {
            let problem =
                format!("two limits are named {}; rename one, as the name selects the counter", quote(name));
            return Err(Mistake::Name(place, ConfigError::new(problem)));
        }
    }
    let resolve = |(place, entry): (usize, &Entry)| {
        let unknown =
            |name: &str| Mistake::Replaces(place, words::unknown("limit to replace", name, names()));
        entry
            .route
            .replaces
            .iter()
            .map(|name| places.get(&**name).copied().ok_or_else(|| unknown(name)))
            .collect()
    };
    entries.iter().enumerate().map(resolve).collect()
}

/// A place that leads back to itself. Walks with its own stack, as a chain can be long.
fn in_a_circle(edges: &[Vec<usize>]) -> Option<usize> {
    let (mut seen, mut on_path) = (vec![false; edges.len()], vec![false; edges.len()]);
    for start in 0..edges.len() {
        let mut path = Vec::new();
        let mut next = Some(start);
        loop {
            match next {
                Some(place) if on_path[place] => return Some(place),
                Some(place) if !seen[place] => {
                    (seen[place], on_path[place]) = (true, true);
                    path.push((place, edges[place].iter()));
                }
                Some(_) => {}
                None => path.pop().into_iter().for_each(|(place, _)| on_path[place] = false),
            }
            let Some((_, unexplored)) = path.last_mut() else { break };
            next = unexplored.next().copied();
        }
    }
    None
}
