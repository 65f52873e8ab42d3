use std::borrow::Cow;

use http::{HeaderName, Method};

use super::{
    condition::{Condition, Glob, NO_NEGATION, host_pattern},
    coverage::Coverage,
};
use crate::{
    extract::{Networks, named},
    model::ConfigError,
};

/// Which requests a rule applies to, and which other rules it stands in for there. A path pattern
/// converts into one.
///
/// Patterns use axum's syntax (`/users/{id}`, `/api/{*rest}`). Inside a nested router, they may be written with
/// or without its prefix. A rule has one budget across all its paths.
///
/// ```
/// # use http::Method;
/// # use tower_weir::Route;
/// let login = Route::paths(["/login"]).methods([Method::POST]).replaces(["default"]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Route {
    pub(super) paths: Option<Vec<String>>,
    pub(super) methods: Option<Vec<Method>>,
    pub(super) conditions: Vec<Condition>,
    pub(super) replaces: Vec<String>,
    /// The first mistake, which the builder reports.
    error: Option<ConfigError>,
}

impl Route {
    /// Every request.
    pub fn any() -> Self {
        Self::default()
    }

    /// The requests whose path matches any of these patterns, as sent or in normal form: decoded, in
    /// lower case, and without dot segments, `;parameters` and extra slashes.
    pub fn paths(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { paths: Some(patterns.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    /// Only these methods, and those of earlier calls. GET covers HEAD. A request also counts as the
    /// method that it names in `X-HTTP-Method-Override`, its variants, or `?_method=`.
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.methods.get_or_insert_default().extend(methods);
        self
    }

    /// Only these hosts, whatever their letter case, port or final dot. `*.example.com` is every name below
    /// `example.com`, and not that one itself.
    pub fn hosts(self, hosts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let hosts: Result<Vec<String>, _> =
            hosts.into_iter().map(|host| host_pattern(host.as_ref())).collect();
        self.when(hosts.map(Condition::Hosts))
    }

    /// Only the requests that have this header, with a value that matches `pattern` in any letter case. A `*` stands
    /// for any text. All of a route's conditions must hold.
    pub fn when_header(self, name: HeaderName, pattern: &str) -> Self {
        self.when(Glob::new(name.as_str(), pattern.trim()).map(|glob| Condition::Header(name, glob)))
    }

    /// Only the requests that have this query parameter, with a decoded value that matches as for
    /// [`when_header`](Self::when_header).
    pub fn when_query(self, name: impl Into<String>, pattern: &str) -> Self {
        let name = name.into();
        self.when(Glob::new(&name, pattern).map(|glob| Condition::Query(name, glob)))
    }

    /// Only the clients in these networks, written as `"192.0.2.0/24"` or as single addresses.
    pub fn when_ips(self, networks: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.when(Networks::parse(networks).map(Condition::Clients))
    }

    pub(crate) fn when(mut self, condition: Result<Condition, ConfigError>) -> Self {
        match condition.and_then(check) {
            Ok(condition) => self.conditions.push(condition),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Reports the mistake that has been made so far, if any.
    pub(crate) fn checked(mut self) -> Result<Self, ConfigError> {
        self.error.take().map_or(Ok(self), Err)
    }

    /// Leaves the rules with these names out, where this one is enforced and not skipped, and the
    /// path matches both as sent and in normal form.
    pub fn replaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.replaces.extend(names.into_iter().map(Into::into));
        self
    }

    /// `overrides` are the other methods that the request asks to be taken for.
    pub(super) fn covers(&self, method: &Method, overrides: &[Cow<'_, str>]) -> Coverage {
        let Some(methods) = &self.methods else { return Coverage::EveryReading };
        let head = methods.contains(&Method::GET).then_some("HEAD");
        let names = || methods.iter().map(Method::as_str).chain(head);
        let readings = || overrides.iter().map(|method| &**method).chain([method.as_str()]);
        if readings().all(|reading| names().any(|name| name == reading)) {
            Coverage::EveryReading
        // Some servers ignore the method's letter case.
        } else if readings().any(|reading| names().any(|name| name.eq_ignore_ascii_case(reading))) {
            Coverage::SomeReading
        } else {
            Coverage::None
        }
    }
}

impl From<&str> for Route {
    fn from(pattern: &str) -> Self {
        Self::paths([pattern])
    }
}

/// Fails for a condition that no request can meet.
fn check(condition: Condition) -> Result<Condition, ConfigError> {
    let empty = |of: &str| {
        Err(ConfigError::new(format!(
            "the list of {of} is empty, so nothing matches; leave it out to match all"
        )))
    };
    match &condition {
        Condition::Hosts(hosts) if hosts.is_empty() => empty("hosts"),
        Condition::Clients(networks) if networks.is_empty() => empty("addresses"),
        Condition::Header(_, glob) if glob.is_empty() => {
            Err(ConfigError::invalid("pattern", "", NO_NEGATION))
        }
        Condition::Header(name, _) => named::check_header(name),
        Condition::Query(name, _) => named::check_name(name),
        Condition::Hosts(_) | Condition::Clients(_) => Ok(()),
    }?;
    Ok(condition)
}
