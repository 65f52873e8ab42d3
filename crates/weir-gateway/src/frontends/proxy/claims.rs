//! The headers in which a client could tell the upstream something other than what Weir has counted.

use foldhash::HashSet;
use http::{HeaderMap, HeaderName};
use tower_weir::{Rules, internal};

/// Frameworks believe these of a proxy, besides `X-Forwarded-*` and the usual headers for the client's address.
const BELIEVED: &[&str] = &[
    "cf-connecting-ipv6",
    "client-ip",
    "forwarded-for",
    "front-end-https",
    "proxy-client-ip",
    "wl-proxy-client-ip",
    "x-appengine-user-ip",
    "x-azure-clientip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-forwarded",
    "x-host",
    "x-original-forwarded-for",
    "x-original-host",
    "x-original-uri",
    "x-original-url",
    "x-originating-ip",
    "x-proxyuser-ip",
    "x-remote-addr",
    "x-remote-ip",
    "x-rewrite-url",
    "x-scheme",
    "x-url-scheme",
];

pub(super) struct Claims {
    /// The headers that only a trusted proxy may send.
    of_proxies: HashSet<String>,
    /// The headers that the rules read or the gateway replaces, as they are named there and with hyphens.
    read: HashSet<HeaderName>,
    read_with_hyphens: HashSet<String>,
}

impl Claims {
    pub(super) fn new<'a>(rules: &Rules, replaced: impl Iterator<Item = &'a HeaderName>) -> Self {
        let own = internal::client_ip_header(rules);
        let of_proxies = BELIEVED.iter().copied().chain(internal::FORWARDING_HEADERS).map(str::to_owned);
        let read = HashSet::from_iter(internal::headers_read(rules).into_iter().chain(replaced.cloned()));
        Self {
            of_proxies: of_proxies.chain([own.to_string(), with_hyphens(own)]).collect(),
            read_with_hyphens: read.iter().map(with_hyphens).collect(),
            read,
        }
    }

    /// Removes the likes of `X_Api_Key`, which a CGI-style upstream would read in place of `X-Api-Key`.
    pub(super) fn remove_lookalikes(&self, headers: &mut HeaderMap) {
        remove(headers, |name| {
            name.as_str().bytes().any(|byte| matches!(byte, b'_' | b'.')) && !self.read.contains(name) && {
                let plain = with_hyphens(name);
                self.read_with_hyphens.contains(&plain) || self.is_of_proxies(&plain)
            }
        });
    }

    /// Removes what a client says of itself as if it were a proxy.
    pub(super) fn remove_forged(&self, headers: &mut HeaderMap) {
        remove(headers, |name| self.is_of_proxies(name.as_str()));
    }

    /// Removes the trailers that an upstream could merge into the headers that count.
    pub(super) fn remove_from_trailers(&self, trailers: &mut HeaderMap) {
        remove(trailers, |name| {
            let plain = with_hyphens(name);
            self.read_with_hyphens.contains(&plain) || self.is_of_proxies(&plain)
        });
    }

    fn is_of_proxies(&self, name: &str) -> bool {
        name.starts_with("x-forwarded-") || self.of_proxies.contains(name)
    }
}

fn with_hyphens(name: &HeaderName) -> String {
    name.as_str().replace(['_', '.'], "-")
}

fn remove(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    for name in Vec::from_iter(headers.keys().filter(|name| is_unwanted(name)).cloned()) {
        headers.remove(name);
    }
}
