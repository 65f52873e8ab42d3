//! Keys that the client sends. Each is read as an application would read it, so that another
//! spelling of the same secret has the same budget.

use std::borrow::Cow;

use http::{
    HeaderName,
    header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION},
    request::Parts,
};
use percent_encoding::percent_decode;

use super::found::Found;
use crate::model::Key;

pub(super) fn header(request: &Parts, name: &HeaderName) -> Found {
    only(request.headers.get_all(name).iter().map(|value| header_value(name, value.as_bytes())))
}

/// A header's value, with an authentication scheme in its usual spelling and one space after it.
pub(super) fn header_value<'a>(name: &HeaderName, value: &'a [u8]) -> Cow<'a, [u8]> {
    const SCHEMES: [&str; 14] = [
        "Bearer",
        "Basic",
        "Token",
        "Digest",
        "ApiKey",
        "Api-Key",
        "Key",
        "JWT",
        "DPoP",
        "OAuth",
        "Negotiate",
        "NTLM",
        "SSWS",
        "Bot",
    ];
    let value = value.trim_ascii();
    if (name == AUTHORIZATION || name == PROXY_AUTHORIZATION)
        && let Some(space) = value.iter().position(u8::is_ascii_whitespace)
    {
        let (scheme, credentials) = value.split_at(space);
        let usual = SCHEMES.into_iter().map(str::as_bytes).find(|usual| usual.eq_ignore_ascii_case(scheme));
        return [usual.unwrap_or(scheme), credentials.trim_ascii()].join(&b' ').into();
    }
    value.into()
}

pub(super) fn bearer(request: &Parts) -> Found {
    // A line of another scheme has no token, and so conflicts with one that has.
    only(request.headers.get_all(AUTHORIZATION).iter().map(|value| {
        match value.as_bytes().trim_ascii().split_at_checked("bearer ".len()) {
            Some((scheme, token)) if scheme.trim_ascii_end().eq_ignore_ascii_case(b"bearer") => {
                token.trim_ascii()
            }
            _ => &[],
        }
    }))
}

pub(super) fn query(request: &Parts, name: &str) -> Found {
    let pairs = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    only(pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()))
}

pub(super) fn cookie(request: &Parts, name: &str) -> Found {
    let pairs =
        request.headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    let values = pairs.filter_map(|pair| {
        let value =
            pair.trim_ascii().strip_prefix(name.as_bytes())?.trim_ascii().strip_prefix(b"=")?.trim_ascii();
        let value = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value);
        Some(percent_decode(value).collect::<Vec<u8>>())
    });
    // Honest browsers do send two cookies of one name, so that is no reason to refuse them.
    match only(values) {
        Found::Conflict => Found::Unclear,
        found => found,
    }
}

/// The one value among `values`, as a key that stays readable.
pub(super) fn only_id<T: AsRef<[u8]>>(values: impl Iterator<Item = T>) -> Found {
    one_key(values, |id| Key::id(String::from_utf8_lossy(id)))
}

fn only<T: AsRef<[u8]>>(values: impl Iterator<Item = T>) -> Found {
    one_key(values, |secret| Key::secret(secret))
}

/// The one value among `values`. If they differ, the application might believe one while we counted another.
fn one_key<T: AsRef<[u8]>>(mut values: impl Iterator<Item = T>, key: fn(&[u8]) -> Key) -> Found {
    match values.next() {
        Some(first) if values.any(|other| other.as_ref() != first.as_ref()) => Found::Conflict,
        Some(first) if !first.as_ref().is_empty() => Found::Key(key(first.as_ref())),
        _ => Found::Missing,
    }
}
