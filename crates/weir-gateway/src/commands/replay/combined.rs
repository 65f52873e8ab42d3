//! The common and combined formats of nginx and Apache.

use std::borrow::Cow;

use http::{Method, StatusCode};

use super::line::{self, Line, Reader};
use crate::request_target;

pub(super) fn read(text: &str, reader: &mut Reader) -> Option<Line> {
    let (before, time, rest) = around_time(text)?;
    let (request, rest) = quoted(rest)?;
    let (at, request) = (reader.common_time(time)?, unescape(request));
    let mut words = request.split(|&byte| byte == b' ');
    let (method, target) = (Method::from_bytes(words.next()?).ok()?, request_target::read(words.next()?)?);
    if words.next().is_some_and(|version| !version.starts_with(b"HTTP/")) {
        return None;
    }

    // Apache's vhost_combined puts the host first.
    let (client, host) = match before.split_once(' ')? {
        (host, after) if after.split(' ').next().and_then(line::address).is_some() => {
            (after.split(' ').next()?, Some(host))
        }
        (client, _) => (client, None),
    };
    let (status, mut rest) = rest.trim_start().split_once(' ').unwrap_or((rest.trim_start(), ""));
    let mut headers = Vec::new();
    if !reader.wanted.is_empty() {
        rest = rest.trim_start_matches(|c| c != ' ');
        // nginx's `main` has the third. Other formats have other fields there, which are not in quotes.
        let fields = ["referer", "user-agent", "x-forwarded-for"].into_iter().map_while(|name| {
            let value;
            (value, rest) = quoted(rest.strip_prefix(" \"")?)?;
            Some((name, value))
        });
        for (name, value) in fields.chain(host.map(|host| ("host", host))) {
            let wanted = reader.wanted.iter().find(|wanted| *wanted == name);
            headers
                .extend(wanted.and_then(|name| Some((name.clone(), line::header_value(&unescape(value))?))));
        }
    }
    let status = StatusCode::from_bytes(status.as_bytes()).ok();
    Some(Line { at, client: reader.client(client)?, method, target, headers, status })
}

/// Whether a line starts as this format's do, with a client and a time.
pub(super) fn has_time(text: &str, reader: &mut Reader) -> bool {
    around_time(text).is_some_and(|(before, time, _)| {
        before.split(' ').next().and_then(line::address).is_some() && reader.common_time(time).is_some()
    })
}

/// What stands before a line's time, the time, and the rest from the start of the request.
fn around_time(text: &str) -> Option<(&str, &str, &str)> {
    // The user's name may hold spaces and brackets, but no bare quote.
    let (before, rest) = text.split_once("] \"")?;
    let (before, time) = before.rsplit_once('[')?;
    Some((before, time, rest))
}

/// Splits `text` at its first quote that is not escaped.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let is_escaped = |at: usize| text[..at].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
    let (end, _) = text.match_indices('"').find(|(at, _)| !is_escaped(*at))?;
    Some((&text[..end], &text[end + 1..]))
}

/// nginx writes a byte as `\x22`, and Apache also puts a backslash before a quote or another.
fn unescape(text: &str) -> Cow<'_, [u8]> {
    if !text.contains('\\') {
        return text.as_bytes().into();
    }
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, after @ ..] = rest {
        let hex = || u8::from_str_radix(str::from_utf8(after.strip_prefix(b"x")?.get(..2)?).ok()?, 16).ok();
        let (byte, length) = match (first, hex(), after.first()) {
            (b'\\', Some(byte), _) => (byte, 4),
            (b'\\', _, Some(&escaped @ (b'"' | b'\\'))) => (escaped, 2),
            _ => (*first, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    bytes.into()
}
