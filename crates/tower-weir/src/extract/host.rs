//! The host that a request is for.

use http::{header::HOST, request::Parts};

/// The host in the target, and each one that a `Host` header names. The first should win, but hyper hands an
/// application both.
pub(crate) fn hosts(request: &Parts) -> impl Iterator<Item = String> {
    let headers = request.headers.get_all(HOST).iter();
    let headers = headers.map(|host| plain_host(&String::from_utf8_lossy(host.as_bytes())));
    request.uri.host().map(plain_host).into_iter().chain(headers)
}

/// A host without letter case, port or final dot.
pub(crate) fn plain_host(host: &str) -> String {
    let host = host.trim();
    // Servers such as nginx end the name at its first colon, whatever follows.
    let name = match host.split_inclusive(']').next().filter(|_| host.starts_with('[')) {
        Some(address) => address,
        None => host.split_once(':').map_or(host, |(name, _)| name),
    };
    name.trim_end_matches('.').to_ascii_lowercase()
}
