use std::{collections::HashMap, sync::Arc};

use http::request::Parts;

use super::{
    api::Rules,
    check::{Mistake, check},
    key_watch::KeyWatch,
    modes::Mode,
    path::{Paths, Pattern},
    resolve,
    route::Route,
    rule::Rule,
    set::{Routed, RuleSet},
    style::{self, HeaderStyle, Styles},
};
use crate::{
    extract::{ClientIp, Networks},
    model::{ConfigError, quote, words},
};

/// Gathers [`Rules`]. Mistakes are reported by [`build`](Self::build).
#[derive(Debug, Default)]
#[must_use]
pub struct RulesBuilder {
    set: RuleSet,
    /// The first mistake.
    error: Option<ConfigError>,
}

impl Rules {
    /// Starts an empty set.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }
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
            let route = route.checked()?;
            if route.paths.as_ref().is_some_and(Vec::is_empty) || route.methods.as_ref().is_some_and(Vec::is_empty) {
                let name = quote(rule.limit.name());
                return Err(ConfigError::new(format!(
                    "limit {name} has an empty list of paths or methods, so nothing matches; leave the list out to match all"
                )));
            }
            match &route.paths {
                Some(paths) => add_paths(&mut set.paths, set.rules.len(), paths)?,
                None => set.everywhere.push(set.rules.len()),
            }
            set.has_methods |= route.methods.is_some();
            set.has_max_wait |= !rule.max_wait.is_zero();
            set.has_async_steps |= rule.keys().any(|key| key.has_extractors()) || rule.mode == Mode::Enforce && resolve::has_lookups(&rule);
            let uses_lookup = rule.uses_lookup();
            set.rules.push(Routed { rule, route, replaces: Vec::new(), key_watch: KeyWatch::default(), uses_lookup });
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
        self.attempt(|set| {
            set.exemptions.networks =
                set.exemptions.networks.iter().chain(Networks::parse(networks)?.iter()).collect();
            Ok(())
        })
    }

    /// Exempts a GET or a HEAD from the rules that have no paths, if every reading of its path ends in one of these
    /// extensions, such as `"css"`. Use it only if your server gives such a path a file or a cheap 404.
    pub fn exempt_extensions(self, extensions: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.attempt(|set| {
            for text in extensions {
                let extension = text.as_ref().trim().trim_start_matches('*').trim_start_matches('.');
                if extension.is_empty() || !extension.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                    return Err(ConfigError::invalid(
                        "extension",
                        text.as_ref(),
                        r#"write letters and digits, such as "css""#,
                    ));
                }
                set.exemptions.extensions.push(extension.to_ascii_lowercase());
            }
            Ok(())
        })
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
    pub fn client_ip(self, client_ip: ClientIp) -> Self {
        self.attempt(|set| client_ip.check().map(|()| set.client_ip = client_ip))
    }

    /// Which headers to send: one draft, with or without `XRateLimit`. The default is `Draft6`.
    pub fn headers(self, styles: impl IntoIterator<Item = HeaderStyle>) -> Self {
        self.attempt(|set| {
            set.styles = Styles::new(&Vec::from_iter(styles))?;
            Ok(())
        })
    }

    /// Lets pages from these origins, or from all with `"*"`, read a rejection and the quota headers. It opens no
    /// other response to them.
    pub fn cors_origins(self, origins: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.attempt(|set| {
            for text in origins {
                Arc::make_mut(set.presentation.get_or_insert_default())
                    .origins
                    .push(style::origin(text.as_ref())?);
            }
            Ok(())
        })
    }

    /// Replaces the body of a 429 that has a `Retry-After`. In `text`, `{retry_after}` stands for its seconds. The
    /// layer's hooks win over this.
    pub fn denial_body(self, content_type: &str, text: impl Into<String>) -> Self {
        self.attempt(|set| {
            let value = style::content_type(content_type)?;
            Arc::make_mut(set.presentation.get_or_insert_default()).body = Some((value, text.into()));
            Ok(())
        })
    }

    /// Gives every denial by the limit of this `name` a response of its own.
    #[cfg(feature = "toml")]
    pub(crate) fn denial_response(mut self, name: &str, response: style::DenialResponse) -> Self {
        Arc::make_mut(self.set.presentation.get_or_insert_default())
            .by_limit
            .insert(name.to_owned(), response);
        self
    }

    /// Says where requests have the credential by which their plans are looked up.
    #[cfg(feature = "toml")]
    pub(crate) fn plan_credentials(mut self, credentials: Vec<crate::KeyBy>) -> Self {
        self.set.plan_lookup.credentials = credentials;
        self
    }

    /// Checks the rules.
    ///
    /// # Errors
    ///
    /// For a malformed pattern or network, header styles that clash, a name that is used twice, replacements
    /// that name no rule or go in a circle, and a setting that can never take effect.
    pub fn build(self) -> Result<Rules, ConfigError> {
        self.checked()?.link().map_err(|wrong| wrong.error)
    }

    /// Reports the mistake that has been made so far, if any.
    pub(crate) fn checked(mut self) -> Result<Self, ConfigError> {
        self.error.take().map_or(Ok(self), Err)
    }

    /// Resolves the names by which rules replace each other, and checks each rule against the rest.
    pub(crate) fn link(self) -> Result<Rules, Mistake> {
        let mut set = self.set;
        let replaces = resolve_names(&set.rules)?;
        check(&set)?;
        if let Some(rule) = in_a_circle(&replaces) {
            let name = quote(set.rules[rule].rule.limit.name());
            let problem =
                format!("limit {name} replaces itself, directly or through others; remove one `replaces`");
            return Err(Mistake { rule, setting: "replaces", error: ConfigError::new(problem) });
        }
        for (routed, replaces) in set.rules.iter_mut().zip(replaces) {
            routed.replaces = replaces;
        }
        Ok(Rules(Arc::new(set)))
    }

    fn attempt(mut self, change: impl FnOnce(&mut RuleSet) -> Result<(), ConfigError>) -> Self {
        if self.error.is_none() {
            self.error = change(&mut self.set).err();
        }
        self
    }
}

/// The rule gets the builder's checks. With a mistake in it, a new layer answers 500 with the cause, and a running one
/// keeps its old rules. Both log an error.
impl From<Rule> for Rules {
    fn from(rule: Rule) -> Self {
        let built = Self::builder().rule(rule).build();
        built.unwrap_or_else(|error| Self(Arc::new(RuleSet { mistake: Some(error), ..RuleSet::default() })))
    }
}

fn add_paths(
    paths: &mut Paths,
    owner: usize,
    patterns: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<(), ConfigError> {
    for text in patterns {
        paths.add(owner, Pattern::parse(text.as_ref())?)?;
    }
    Ok(())
}

/// For each rule, the indices of those that it replaces.
fn resolve_names(rules: &[Routed]) -> Result<Vec<Vec<usize>>, Mistake> {
    let names = || rules.iter().map(|routed| routed.rule.limit.name());
    let mut indices = HashMap::new();
    for (rule, name) in names().enumerate() {
        if indices.insert(name, rule).is_some() {
            let problem =
                format!("two limits are named {}; rename one, as the name selects the counter", quote(name));
            return Err(Mistake { rule, setting: "name", error: ConfigError::new(problem) });
        }
    }
    let mut replaces = vec![Vec::new(); rules.len()];
    for (rule, routed) in rules.iter().enumerate() {
        for name in &routed.route.replaces {
            let Some(&replaced) = indices.get(name.as_str()) else {
                let error = words::unknown("limit to replace", name, names());
                return Err(Mistake { rule, setting: "replaces", error });
            };
            replaces[rule].push(replaced);
        }
    }
    Ok(replaces)
}

/// A node whose `edges` lead back to itself. The search keeps its own stack, as a chain can be long.
fn in_a_circle(edges: &[Vec<usize>]) -> Option<usize> {
    let mut seen = vec![false; edges.len()];
    let mut on_path = vec![false; edges.len()];
    for start in 0..edges.len() {
        if seen[start] {
            continue;
        }
        (seen[start], on_path[start]) = (true, true);
        let mut path = vec![(start, edges[start].iter())];
        while let Some((node, unexplored)) = path.last_mut() {
            match unexplored.next() {
                Some(&next) if on_path[next] => return Some(next),
                Some(&next) if seen[next] => {}
                Some(&next) => {
                    (seen[next], on_path[next]) = (true, true);
                    path.push((next, edges[next].iter()));
                }
                None => {
                    on_path[*node] = false;
                    path.pop();
                }
            }
        }
    }
    None
}
