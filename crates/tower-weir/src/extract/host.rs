//! The host that a request is for.

use http::{header::HOST, request::Parts};

/// The host in the target, which wins, or else each one that a `Host` header names.
pub(crate) fn hosts(request: &Parts) -> impl Iterator<Item = String> {
    let in_target = request.uri.host();
    let headers = request.headers.get_all(HOST).iter().filter(move |_| in_target.is_none());
    in_target
        .map(plain_host)
        .into_iter()
        .chain(headers.map(|host| plain_host(&String::from_utf8_lossy(host.as_bytes()))))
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
