use std::borrow::Cow;

use http::Method;

/// Which requests a rule applies to, and which other rules it stands in for there. A path pattern
/// converts into one.
///
/// Patterns use axum's syntax (`/users/{id}`, `/api/{*rest}`) and match the URI as the layer sees
/// it, so inside a nested router the prefix is gone. A rule has one budget across all its paths.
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
    pub(super) replaces: Vec<String>,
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

/// Servers disagree on what a request means, so a route can match in some readings of it and not others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    None,
    SomeReading,
    EveryReading,
}

impl From<&str> for Route {
    fn from(pattern: &str) -> Self {
        Self::paths([pattern])
    }
}
