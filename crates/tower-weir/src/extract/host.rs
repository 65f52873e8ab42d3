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
    let name = host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(name, _)| name);
    name.trim_end_matches('.').to_ascii_lowercase()
}
