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

/// The path as the client sent it, if a nested router has taken off its start.
#[cfg_attr(not(feature = "axum"), allow(unused_variables))]
pub(crate) fn path_before_nesting(parts: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    {
        parts.extensions.get::<axum::extract::NestedPath>()?;
        let (before, now) = (parts.extensions.get::<axum::extract::OriginalUri>()?.path(), parts.uri.path());
        // Otherwise the application has changed the path, to ask about another.
        (before.ends_with(now) || now == "/").then_some(before)
    }
    #[cfg(not(feature = "axum"))]
    None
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
