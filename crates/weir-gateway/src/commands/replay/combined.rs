//! The common and combined formats of nginx and Apache.

use std::{borrow::Cow, net::IpAddr};

use http::StatusCode;

use super::line::{self, FORWARDED_FOR, Headers, Line, Reader, Unread};

pub(super) fn read(text: &str, reader: &mut Reader) -> Result<Line, Unread> {
    let mut request = || {
        let (before, time, rest) = around_time(text)?;
        let (request, rest) = quoted(rest)?;
        Some((before, reader.common_time(time)?, line::request_line(&unescape(request))?, rest))
    };
    let (before, at, (method, target), rest) = request().ok_or(Unread::NoRequest)?;
    let (host, sender) = host_and_sender(before).ok_or(Unread::NoClient)?;
    reader.hosts.note(host);
    let (status, rest) = rest.trim_start().split_once(' ').unwrap_or((rest.trim_start(), ""));
    let mut headers = Headers::new();
    if !reader.wanted.is_empty() {
        reader.keep(&mut headers, "host", host.as_bytes());
        read_headers(rest.trim_start_matches(|c| c != ' '), reader, &mut headers)?;
    }
    let client = reader.sender(sender, &mut headers)?;
    let status = StatusCode::from_bytes(status.as_bytes()).ok();
    Ok(Line { at, client, method, target, headers, status })
}

/// Reads `[HOST] CLIENT IDENT USER`, where the client may be a chain with commas, and the user may have spaces.
fn host_and_sender(text: &str) -> Option<(&str, &str)> {
    /// The first word, or a whole chain, and the rest.
    fn field(text: &str) -> Option<(&str, &str)> {
        let (end, _) = text.match_indices(' ').find(|(at, _)| !text[..*at].ends_with(','))?;
        Some((&text[..end], &text[end + 1..]))
    }
    let is_address = |field: &str| field.contains(',') || line::address(field).is_some();
    let (first, rest) = field(text)?;
    let (second, rest) = field(rest).unwrap_or((rest, ""));
    if second != "-" && is_address(second) {
        // Apache's vhost_combined and nginx-proxy put the host first.
        Some((first, second))
    } else if is_address(first)
        || second == "-" && !rest.ends_with("- - ")
        || rest.split_whitespace().count() == 1
    {
        Some(("", first))
    } else {
        None
    }
}

fn read_headers(mut rest: &str, reader: &Reader, headers: &mut Headers) -> Result<(), Unread> {
    for name in ["referer", "user-agent", FORWARDED_FOR] {
        let Some(field) = rest.strip_prefix(" \"") else { break };
        // syslog cuts a long line, and what names the client may be gone.
        let (value, after) = quoted(field).ok_or(Unread::NoClient)?;
        // The third field of nginx's `main` ends in a bare address. That of nginx-proxy is the upstream, with its port.
        if name != FORWARDED_FOR
            || value.rsplit(',').next().is_some_and(|last| last.trim().parse::<IpAddr>().is_ok())
        {
            reader.keep(headers, name, &unescape(value));
        }
        rest = after;
    }
    Ok(())
}

/// Whether a line starts as this format's do, with a client and a time.
pub(super) fn has_time(text: &str, reader: &mut Reader) -> bool {
    around_time(text).is_some_and(|(before, time, _)| {
        host_and_sender(before).is_some() && reader.common_time(time).is_some()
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
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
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
