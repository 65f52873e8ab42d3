//! One request from a log, and what reading any format needs.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri, request::Parts};
use jiff::fmt::strtime;
use tower_weir::PeerAddr;

pub(super) struct Line {
    /// Milliseconds since the epoch.
    pub(super) at: u64,
    pub(super) client: IpAddr,
    pub(super) method: Method,
    pub(super) target: Uri,
    pub(super) headers: Vec<(HeaderName, HeaderValue)>,
    pub(super) status: Option<StatusCode>,
}

impl Line {
    pub(super) fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.at)
    }

    pub(super) fn into_request(self) -> Parts {
        let (mut request, ()) = Request::new(()).into_parts();
        (request.method, request.uri) = (self.method, self.target);
        request.headers.extend(self.headers);
        request.extensions.insert(PeerAddr::new((self.client, 0).into()));
        request
    }
}

pub(super) struct Reader {
    /// The only headers that are worth copying from a line.
    pub(super) wanted: Vec<HeaderName>,
    /// The made-up address of each client that the log gives by name.
    pub(super) names: HashMap<String, IpAddr>,
    /// Most lines have the same time as the one before.
    latest: (String, Option<u64>),
}

impl Reader {
    pub(super) fn new(wanted: Vec<HeaderName>) -> Self {
        Self { wanted, names: HashMap::default(), latest: (String::new(), None) }
    }

    /// Reads a time such as `10/Oct/2025:13:55:36 +0200`.
    pub(super) fn common_time(&mut self, text: &str) -> Option<u64> {
        if self.latest.0 != text {
            let time = strtime::parse("%d/%b/%Y:%H:%M:%S %z", text).and_then(|time| time.to_timestamp());
            self.latest = (text.to_owned(), time.ok().and_then(|time| time.as_millisecond().try_into().ok()));
        }
        self.latest.1
    }

    /// Reads an address, or a host name as Apache can log one.
    pub(super) fn client(&mut self, text: &str) -> Option<IpAddr> {
        let is_name = || {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.len() < 256
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        address(text).or_else(|| {
            // Each name gets a /64 of its own, in a range that is never routed.
            let next = Ipv6Addr::from((0x0100 << 112) + ((self.names.len() as u128) << 64));
            is_name().then(|| *self.names.entry(text.to_ascii_lowercase()).or_insert(next.into()))
        })
    }
}

/// Reads an address, with or without a port.
pub(super) fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|address| address.ip()))
}

/// Logs write these in place of a value that they lack or hide.
pub(super) fn header_value(bytes: &[u8]) -> Option<HeaderValue> {
    HeaderValue::from_bytes(bytes).ok().filter(|_| !matches!(bytes, b"" | b"-" | b"REDACTED"))
}
