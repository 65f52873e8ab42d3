//! One request from a log, and what reading any format needs.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri, request::Parts};
use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::Offset};
use tower_weir::PeerAddr;

use crate::request_target;

pub(super) const FORWARDED_FOR: &str = "x-forwarded-for";

pub(super) type Headers = Vec<(HeaderName, HeaderValue)>;

/// Why a line gives no request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unread {
    NoRequest,
    /// It is a request, but who sent it cannot be told.
    NoClient,
}

#[derive(Clone)]
pub(super) struct Line {
    /// Milliseconds since the epoch.
    pub(super) at: u64,
    pub(super) client: IpAddr,
    pub(super) method: Method,
    pub(super) target: Uri,
    pub(super) headers: Headers,
    pub(super) status: Option<StatusCode>,
}

impl Line {
    pub(super) fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.at)
    }

    /// About how many bytes it takes.
    pub(super) fn size(&self) -> usize {
        let target = self.target.path_and_query().map_or(0, |target| target.as_str().len());
        let headers: usize = self.headers.iter().map(|(_, value)| 80 + value.len()).sum();
        size_of::<Self>()
            + self.method.as_str().len()
            + target
            + self.target.authority().map_or(0, |host| host.as_str().len())
            + headers
    }

    pub(super) fn into_request(self) -> Parts {
        let (mut request, ()) = Request::new(()).into_parts();
        (request.method, request.uri) = (self.method, self.target);
        request.headers.extend(self.headers);
        request.extensions.insert(PeerAddr::new((self.client, 0).into()));
        request
    }
}

/// What has stood before the client, where some formats have the host and others a forwarding header.
#[derive(Default)]
pub(super) struct Hosts {
    has_name: bool,
    first_address: Option<IpAddr>,
    has_several_addresses: bool,
}

impl Hosts {
    pub(super) fn note(&mut self, field: &str) {
        if self.has_name || matches!(field, "" | "-") {
            return;
        }
        match field.parse() {
            Ok(address) => {
                self.has_several_addresses |= address != *self.first_address.get_or_insert(address)
            }
            Err(_) if field.contains(',') => self.has_several_addresses = true,
            Err(_) => self.has_name = true,
        }
    }

    pub(super) fn may_be_clients(&self) -> bool {
        self.has_several_addresses && !self.has_name
    }
}

pub(super) struct Reader {
    /// The only headers that are worth copying from a line.
    pub(super) wanted: Vec<HeaderName>,
    /// The made-up address of each client that the log gives by name.
    pub(super) names: HashMap<String, IpAddr>,
    /// Most lines have the same time as the one before.
    latest: (String, Option<u64>),
    /// Whether any client was given by its address.
    pub(super) has_addresses: bool,
    pub(super) hosts: Hosts,
}

impl Reader {
    pub(super) fn new(wanted: Vec<HeaderName>) -> Self {
        Self {
            wanted,
            names: HashMap::default(),
            latest: (String::new(), None),
            has_addresses: false,
            hosts: Hosts::default(),
        }
    }

    /// Reads a time such as `10/Oct/2025:13:55:36 +0200`.
    pub(super) fn common_time(&mut self, text: &str) -> Option<u64> {
        if self.latest.0 != text {
            let time = strtime::parse("%d/%b/%Y:%H:%M:%S %z", text).and_then(|time| time.to_timestamp());
            self.latest = (text.to_owned(), time.ok().and_then(|time| time.as_millisecond().try_into().ok()));
        }
        self.latest.1
    }

    /// Reads a time in any form of the JSON logs.
    pub(super) fn any_time(&mut self, text: &str) -> Option<u64> {
        if let Ok(number) = text.parse::<f64>() {
            // A number is in seconds, or in the smaller unit that makes it a time before the year 5000.
            let per_second =
                [1.0, 1e3, 1e6, 1e9].into_iter().find(|unit| (0.0..1e11).contains(&(number / unit)))?;
            return Some((number / per_second * 1e3).round() as u64);
        }
        let in_utc = || Offset::UTC.to_timestamp(text.replace('/', "-").parse::<DateTime>().ok()?).ok();
        match text.parse::<Timestamp>().ok().or_else(in_utc) {
            Some(time) => time.as_millisecond().try_into().ok(),
            None => self.common_time(text),
        }
    }

    /// Keeps a header's value, if the rules read that header and the log has not hidden it.
    pub(super) fn keep(&self, headers: &mut Headers, name: &str, value: &[u8]) {
        if let Some(name) = self.wanted.iter().find(|wanted| *wanted == name) {
            headers.extend(header_value(value).map(|value| (name.clone(), value)));
        }
    }

    /// Reads a client, or a forwarding chain in its place. The chain's last address is then the peer, and the whole of
    /// it the header, so that the trusted proxies are passed over as they are live.
    pub(super) fn sender(&mut self, text: &str, headers: &mut Headers) -> Result<IpAddr, Unread> {
        let Some((_, last)) = text.rsplit_once(',') else { return self.client(text).ok_or(Unread::NoClient) };
        headers.retain(|(name, _)| name != FORWARDED_FOR);
        self.keep(headers, FORWARDED_FOR, text.as_bytes());
        self.has_addresses = true;
        address(last.trim()).ok_or(Unread::NoClient)
    }

    /// Reads an address, or a host name as Apache can log one.
    fn client(&mut self, text: &str) -> Option<IpAddr> {
        let is_name = || {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.len() < 256
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        address(text).inspect(|_| self.has_addresses = true).or_else(|| {
            // Each name gets a /64 of its own, in a range that is never routed.
            let next = Ipv6Addr::from((0x0100 << 112) + ((self.names.len() as u128) << 64));
            is_name().then(|| *self.names.entry(text.to_ascii_lowercase()).or_insert(next.into()))
        })
    }
}

/// Reads `GET /a HTTP/1.1`.
pub(super) fn request_line(text: &[u8]) -> Option<(Method, Uri)> {
    let mut words = text.split(|&byte| byte == b' ');
    let method = Method::from_bytes(words.next()?).ok()?;
    let target = request_target::read(words.next()?)?;
    words.next().is_none_or(|version| version.starts_with(b"HTTP/")).then_some((method, target))
}

/// Reads an address, with or without a port.
pub(super) fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|address| address.ip()))
}

/// Logs write these in place of a value that they lack or hide.
fn header_value(bytes: &[u8]) -> Option<HeaderValue> {
    HeaderValue::from_bytes(bytes).ok().filter(|_| !matches!(bytes, b"" | b"-" | b"REDACTED"))
}
