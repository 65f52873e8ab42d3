//! Reads forwarding headers from the right, where the trusted proxies wrote. Nothing that a client
//! puts on the left can change how that part is read.

use std::net::{IpAddr, SocketAddr};

use http::{HeaderMap, HeaderName};

/// The headers in which proxies usually name the client.
pub(crate) const KNOWN_HEADERS: [&str; 9] = [
    "x-forwarded-for",
    "forwarded",
    "x-real-ip",
    "cf-connecting-ip",
    "cloudfront-viewer-address",
    "fastly-client-ip",
    "fly-client-ip",
    "true-client-ip",
    "x-envoy-external-address",
];

/// Calls `read` with the hops in the header `name`, nearest first. `None` is one that cannot be read.
pub(super) fn with_hops<T>(
    headers: &HeaderMap,
    name: &HeaderName,
    read: impl FnOnce(&mut dyn Iterator<Item = Option<IpAddr>>) -> T,
) -> T {
    let lines = headers.get_all(name).iter().rev().map(|line| line.as_bytes());
    match name.as_str() {
        "forwarded" => read(&mut lines.flat_map(forwarded_hops)),
        "cloudfront-viewer-address" => read(&mut lines.map(cloudfront_address)),
        _ => read(&mut lines.flat_map(plain_hops)),
    }
}

/// CloudFront always adds the port, and puts no brackets around an IPv6 address.
fn cloudfront_address(line: &[u8]) -> Option<IpAddr> {
    let without_port = &line[..line.iter().rposition(|&byte| byte == b':')?];
    address(without_port.trim_ascii())
}

/// The hops of an `X-Forwarded-For` line, nearest first.
fn plain_hops(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
    line.rsplit(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|hop| !hop.is_empty()).map(address)
}

/// The hops of a `Forwarded` line (RFC 7239), nearest first.
fn forwarded_hops(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
    rsplit_unquoted(line, b',').map(|element| {
        let node = rsplit_unquoted(element, b';').find_map(|pair| {
            let (name, value) = pair.split_at_checked(4)?;
            name.eq_ignore_ascii_case(b"for=").then_some(value)
        });
        address(node?)
    })
}

/// The parts of `text` that are not empty, last first, splitting only outside quoted strings.
fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let parts = std::iter::from_fn(move || {
        let text = rest.take()?;
        let mut quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            if byte == b'"' && text[..at].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
                quoted = !quoted;
            } else if byte == separator && !quoted {
                rest = Some(&text[..at]);
                return Some(&text[at + 1..]);
            }
        }
        Some(text)
    });
    parts.map(<[u8]>::trim_ascii).filter(|part| !part.is_empty())
}

/// An address, with or without quotes, brackets, a zone and a port.
fn address(text: &[u8]) -> Option<IpAddr> {
    let text = std::str::from_utf8(text).ok()?.trim_matches('"');
    let parsed =
        text.parse().or_else(|_| text.parse().map(|address: SocketAddr| address.ip())).ok().or_else(|| {
            // The port may be obfuscated, as in `192.0.2.1:_abc`.
            let host = match text.strip_prefix('[') {
                Some(rest) => rest.split_once(']')?.0,
                None => text.split_once(":_").map_or(text, |(host, _)| host),
            };
            host.split('%').next()?.parse().ok()
        });
    parsed.map(|address: IpAddr| address.to_canonical())
}
