//! Finds a header, a query parameter or a cookie wherever a common server would.
//!
//! Servers disagree on how a name may be spelled and on what ends a value. If one of them can find a value that Weir
//! does not, a client can show Weir a made-up key and the application its real one.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, header::COOKIE, request::Parts};
use percent_encoding::percent_decode;

use crate::model::ConfigError;

/// A value that some server would find.
pub(crate) struct Sighting<T> {
    pub(crate) value: T,
    /// Whether all would, as it is written in the usual way.
    pub(crate) is_plain: bool,
}

/// The lines of a header, without the spaces around them.
pub(crate) fn header<'a>(
    headers: &'a HeaderMap,
    name: &'a HeaderName,
) -> impl Iterator<Item = Sighting<&'a [u8]>> {
    headers
        .iter()
        .filter(move |(sent, _)| is_same_header(sent, name))
        .map(move |(sent, value)| Sighting { value: value.as_bytes().trim_ascii(), is_plain: sent == name })
}

/// CGI, WSGI, Rack and PHP give an application `X-Api-Key`, `X_Api_Key` and `X.Api.Key` under one name.
#[inline]
pub(crate) fn is_same_header(one: &HeaderName, other: &HeaderName) -> bool {
    let one = one.as_str().as_bytes();
    let other = other.as_str().as_bytes();
    let is_separator = |byte: &u8| matches!(byte, b'-' | b'_' | b'.');
    one.len() == other.len()
        && (one == other || one.iter().zip(other).all(|(a, b)| a == b || is_separator(a) && is_separator(b)))
}

/// Whether a header's name has a separator other than the usual hyphen.
pub(crate) fn has_odd_separator(name: &HeaderName) -> bool {
    name.as_str().bytes().any(|byte| matches!(byte, b'_' | b'.'))
}

/// A header's name as it is sent, if it was written as nginx, CGI and Django name their variables.
pub(crate) fn plain_header(name: &HeaderName) -> String {
    let name = name.as_str().trim_start_matches('$');
    name.strip_prefix("http_").unwrap_or(name).replace('_', "-")
}

/// Fails for the name of such a variable.
pub(crate) fn check_header(name: &HeaderName) -> Result<(), ConfigError> {
    if name.as_str().starts_with("http_") || name.as_str().starts_with('$') {
        let plain = plain_header(name);
        return Err(ConfigError::new(format!("no client sends a header named {name}; write {plain}")));
    }
    Ok(())
}

/// Fails for a name that no query parameter or cookie has, such as a list or a whole pair.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    if name.is_empty() || name.contains(['=', '&', '?', ';', ',']) || is_encoded(name) {
        return Err(ConfigError::invalid(
            "name",
            name,
            r#"write one name alone, not percent-encoded, such as "api_key""#,
        ));
    }
    Ok(())
}

/// Whether a text has a percent-escape in it. Requests are decoded before they are compared with one.
pub(crate) fn is_encoded(text: &str) -> bool {
    percent_decode(text.as_bytes()).ne(text.bytes())
}

/// The decoded values of a query parameter.
pub(crate) fn query<'a>(request: &'a Parts, name: &'a str) -> impl Iterator<Item = Sighting<Cow<'a, str>>> {
    request.uri.query().unwrap_or_default().split('&').flat_map(move |pair| in_pair(pair, name))
}

/// Its values between two ampersands. Older Go, Python and Rack also end a parameter at a semicolon.
pub(super) fn in_pair<'a>(pair: &'a str, name: &'a str) -> impl Iterator<Item = Sighting<Cow<'a, str>>> {
    let pieces = pair.contains(';').then(|| pair.split(';')).into_iter().flatten();
    let pairs = [(pair, true)].into_iter().chain(pieces.map(|piece| (piece, false)));
    pairs.filter_map(move |(pair, is_whole)| {
        let (sent, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
        is_same_name(sent.as_bytes(), name).then(|| Sighting { value, is_plain: is_whole && sent == name })
    })
}

/// The decoded values of a cookie. Python, and servers that take a comma for a semicolon, start another cookie after a
/// space. It gives `None` if the cookie has a byte outside ASCII, as its grammar has none and Python trims some of them.
pub(super) fn cookie(request: &Parts, name: &str) -> Option<Vec<Vec<u8>>> {
    let lines = request.headers.get_all(COOKIE).iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')).map(<[u8]>::trim_ascii);
    let readings = pairs.flat_map(|pair| {
        let words = || pair.split(u8::is_ascii_whitespace).filter(|word| word.contains(&b'='));
        let pieces = words().nth(1).map(|_| words().map(|word| word.strip_suffix(b",").unwrap_or(word)));
        [pair].into_iter().chain(pieces.into_iter().flatten())
    });
    let mut values = Vec::new();
    for pair in readings {
        let Some(equals_at) = pair.iter().position(|&byte| byte == b'=') else { continue };
        let (sent, value) = (&pair[..equals_at], pair[equals_at + 1..].trim_ascii());
        let sent = Vec::from_iter(sent.iter().copied().filter(u8::is_ascii));
        let sent = sent.trim_ascii();
        if sent == name.as_bytes() || is_same_name(&Cow::from(percent_decode(sent)), name) {
            if !pair.is_ascii() {
                return None;
            }
            values.extend([Some(value), before_next_word(value)].into_iter().flatten().map(cookie_value));
        }
    }
    Some(values)
}

/// The first word of a cookie's value, if the next is another cookie or an attribute.
fn before_next_word(value: &[u8]) -> Option<&[u8]> {
    let mut words = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = words.next()?;
    let next = words.next()?;
    let is_flag =
        ["httponly", "partitioned", "secure"].iter().any(|flag| next.eq_ignore_ascii_case(flag.as_bytes()));
    (is_flag || next.contains(&b'=')).then(|| first.strip_suffix(b",").unwrap_or(first))
}

/// Between quotes, Python reads `\141` and `\a` as `a`.
fn cookie_value(text: &[u8]) -> Vec<u8> {
    let [b'"', quoted @ .., b'"'] = text else { return percent_decode(text).collect() };
    let mut bytes = Vec::new();
    let mut rest = quoted;
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'), rest)
            }
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return percent_decode(&bytes).collect(),
        };
        bytes.push(byte);
    }
}

/// ASP.NET ignores letter case. PHP drops spaces before a name, ends it at a NUL, and reads `.`, `[` and a space in it
/// as `_`. Express reads `key[]` and `key[0]` as a list, which JavaScript takes for its one item. Express and Rack
/// ignore brackets around the whole name.
fn is_same_name(sent: &[u8], name: &str) -> bool {
    let fold = |byte: &u8| if b" .[".contains(byte) { b'_' } else { byte.to_ascii_lowercase() };
    let sent = sent.trim_ascii_start().split(|&byte| byte == 0).next().unwrap_or_default();
    let is_name = |sent: &[u8]| {
        sent.split_at_checked(name.len()).is_some_and(|(start, rest)| {
            let rest = &rest[rest.iter().take_while(|&&byte| byte == b']').count()..];
            let is_item = matches!(rest, [b'[', index @ .., b']'] if index.iter().all(u8::is_ascii_digit));
            (rest.is_empty() || is_item) && start.iter().map(fold).eq(name.as_bytes().iter().map(fold))
        })
    };
    let brackets = sent.iter().take_while(|byte| b"[]".contains(byte)).count();
    is_name(sent) || brackets > 0 && is_name(&sent[brackets..])
}

/// Whether a header, a parameter or a descriptor of this name usually holds a credential.
#[cfg_attr(not(feature = "toml"), allow(unreachable_pub, reason = "only the gateway's module exports it"))]
pub fn names_a_credential(name: &str) -> bool {
    const ENDINGS: &str = "auth authorization bearer cookie credential credentials jwt passwd password secret session sessionid token";
    const KEYS: &str = "access api app auth client functions license master private secret subscription";
    let letters = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let (words, start) = letters.strip_suffix("key").map_or((ENDINGS, &*letters), |start| (KEYS, start));
    words.split(' ').any(|word| start.ends_with(word))
}
