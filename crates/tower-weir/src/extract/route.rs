//! What a router has made of a request's path.

use http::request::Parts;

/// The path pattern by which a rule matched a request.
pub(crate) trait MatchedPattern {
    fn text(&self) -> &str;

    /// The values in `path` of the parameter with this `name`, in one form however they were escaped. There are several
    /// if the readings of the path disagree.
    fn parameter(&self, name: &str, path: &str) -> Vec<String>;
}

/// The template that axum routed by. The raw path would not do, as every URL would get a budget of its own.
#[cfg_attr(not(feature = "axum"), allow(unused_variables))]
pub(super) fn matched_path(parts: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return parts.extensions.get().map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum"))]
    None
}

/// The nested router that has taken off the start of a request's path.
#[derive(Clone, Copy)]
pub(crate) struct Nesting<'a> {
    /// The path as the client sent it.
    pub(crate) whole_path: &'a str,
    /// The template that the router is nested at.
    prefix: &'a str,
}

impl<'a> Nesting<'a> {
    #[cfg_attr(not(feature = "axum"), allow(unused_variables))]
    pub(crate) fn of(parts: &'a Parts) -> Option<Self> {
        #[cfg(feature = "axum")]
        {
            let prefix = parts.extensions.get::<axum::extract::NestedPath>()?.as_str();
            let whole_path = parts.extensions.get::<axum::extract::OriginalUri>()?.path();
            let path = parts.uri.path();
            // Otherwise the application has changed the path, to ask about another.
            (whole_path.ends_with(path) || path == "/").then_some(Self { whole_path, prefix })
        }
        #[cfg(not(feature = "axum"))]
        None
    }

    /// Whether a `pattern` is written with the router's prefix.
    pub(crate) fn is_start_of(self, pattern: &str) -> bool {
        let rest = pattern.strip_prefix(self.prefix.trim_end_matches('/'));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

/// Rails reads `7.json` as 7 in a format.
pub(super) fn number_before_format(value: &str) -> Option<&str> {
    let (number, format) = value.split_once('.')?;
    let is_number = !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
    (is_number && format.starts_with(char::is_alphabetic)).then_some(number)
}

/// A parameter in the form that a typed router gives it: a number without a plus and leading zeros, and a UUID bare.
pub(super) fn plain_parameter(value: &str) -> &str {
    let digits = value.strip_prefix('+').unwrap_or(value);
    if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return &digits[digits.len() - digits.trim_start_matches('0').len().max(1)..];
    }
    let in_braces = || value.strip_prefix('{')?.strip_suffix('}');
    value.strip_prefix("urn:uuid:").or_else(in_braces).filter(|uuid| uuid.len() == 36).unwrap_or(value)
}
