//! What a router has made of a request's path.

use http::request::Parts;
use percent_encoding::percent_decode_str;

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

/// The whole number that a lenient parser makes of a parameter. Python and JavaScript read ` 7`, `0_7`, `7.0`, `70e-1` or `0x7`
/// as 7.
pub(super) fn as_number(value: &str) -> Option<String> {
    let text = percent_decode_str(value).decode_utf8_lossy();
    let text = text.trim_matches(|one: char| one.is_whitespace() || one == '\u{feff}').replace('_', "");
    if let Some(digits) = number_before_format(&text) {
        return Some(plain_parameter(digits).to_owned());
    }
    let prefixed =
        [("0x", 16), ("0o", 8), ("0b", 2)].map(|(prefix, radix)| Some((text.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.into_iter().flatten().next().unwrap_or((&text, 10));
    let whole = digits.split_once('.').filter(|(_, zeros)| zeros.bytes().all(|byte| byte == b'0'));
    if let Ok(number) = i128::from_str_radix(whole.map_or(digits, |(whole, _)| whole), radix) {
        return Some(number.to_string());
    }
    let number = text.parse::<f64>().ok().filter(|number| number.fract() == 0.0 && number.abs() < 1e16)?;
    Some((number as i64).to_string())
}

/// Whether a parameter is a number with digits of another script, which Python reads and others do not.
pub(super) fn has_foreign_digits(value: &str) -> bool {
    let text = percent_decode_str(value).decode_utf8_lossy();
    let is_foreign = |one: char| one.is_numeric() && !one.is_ascii();
    text.contains(is_foreign) && text.trim().chars().all(|one| one.is_numeric() || "_+-".contains(one))
}

/// Rails reads `7.json` as 7 in a format.
fn number_before_format(value: &str) -> Option<&str> {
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
