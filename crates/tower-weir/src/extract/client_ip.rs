use std::{net::IpAddr, sync::Arc};

use http::{HeaderName, request::Parts};

use super::{forwarded, named, networks::Networks, peer::peer, proxy_watch::ProxyWatch};
use crate::model::{ConfigError, Key, Prefixes, embedded_ipv4};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// How to find the client's address. The default trusts no proxy, and takes the peer's address.
///
/// A forwarding header counts only when the peer is a trusted proxy. It is then read from the right,
/// up to the first address that is not trusted.
///
/// ```
/// # use tower_weir::{ClientIp, Quota, Rule, Rules};
/// let rules = Rules::builder()
///     .client_ip(ClientIp::behind(["10.0.0.0/8"])?)
///     .rule(Rule::new("api", Quota::per_minute(100)))
///     .build()?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ClientIp {
    /// `None` unless proxies were named, as a list that comes from the environment may be empty on purpose.
    trusted: Option<Networks>,
    /// So many proxies are trusted whatever their addresses, counted from the peer.
    hops: u8,
    header: HeaderName,
    prefixes: Prefixes,
    watch: Arc<ProxyWatch>,
}

/// Whom a request is counted as.
#[derive(Clone, Copy)]
pub(crate) struct Client {
    pub(crate) address: IpAddr,
    /// The request was forwarded for a client that cannot be read, so this is only a proxy's address.
    pub(crate) is_stand_in: bool,
}

impl Client {
    pub(crate) fn is_in(self, networks: &Networks) -> bool {
        let mut addresses =
            [Some(self.address), embedded_ipv4(self.address).map(IpAddr::V4)].into_iter().flatten();
        addresses.any(|address| networks.contains(address))
    }
}

impl Default for ClientIp {
    fn default() -> Self {
        Self {
            trusted: None,
            hops: 0,
            header: FORWARDED_FOR,
            prefixes: Prefixes::USUAL,
            watch: Arc::new(ProxyWatch::new()),
        }
    }
}

impl ClientIp {
    /// Trusts the proxies in these networks, written as `"10.0.0.0/8"` or as single addresses.
    ///
    /// # Errors
    ///
    /// If a network is malformed.
    pub fn behind(proxies: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        Networks::parse(proxies).map(Self::trusting)
    }

    /// Trusts this many proxies, whatever their addresses, for platforms that do not publish those. With 1,
    /// the client is the last address in the header.
    ///
    /// **This is safe only if nothing else can reach the service.** A client that connects directly, or
    /// through fewer proxies, can name any address.
    ///
    /// # Errors
    ///
    /// Unless `hops` is from 1 to 16.
    pub fn behind_hops(hops: usize) -> Result<Self, ConfigError> {
        match u8::try_from(hops) {
            Ok(hops @ 1..=16) => Ok(Self { hops, ..Self::default() }),
            _ => Err(ConfigError::new(format!(
                "{hops} trusted hops are out of range; use 1 to 16, the number of proxies in front of the service"
            ))),
        }
    }

    pub(crate) fn trusting(proxies: Networks) -> Self {
        Self { trusted: Some(proxies), ..Self::default() }
    }

    /// The one header to read: `x-forwarded-for` (the default), `forwarded`, or one that holds a
    /// single address, such as `cf-connecting-ip`.
    #[must_use]
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// How many leading bits of an IPv6 address make one client. The default is 64.
    ///
    /// # Errors
    ///
    /// Unless `bits` is from 1 to 128.
    pub fn ipv6_prefix(mut self, bits: u8) -> Result<Self, ConfigError> {
        if !(1..=128).contains(&bits) {
            return Err(ConfigError::new(format!(
                "an IPv6 prefix of {bits} is out of range; use 1 to 128, such as 64"
            )));
        }
        self.prefixes.ipv6 = bits;
        Ok(self)
    }

    /// How many leading bits of an IPv4 address make one client. The default is 32. With 24, each /24 has one budget.
    ///
    /// # Errors
    ///
    /// Unless `bits` is from 1 to 32.
    pub fn ipv4_prefix(mut self, bits: u8) -> Result<Self, ConfigError> {
        if !(1..=32).contains(&bits) {
            return Err(ConfigError::new(format!(
                "an IPv4 prefix of {bits} is out of range; use 1 to 32, such as 24"
            )));
        }
        self.prefixes.ipv4 = bits;
        Ok(self)
    }

    /// Fails if a header is named that no peer would be believed in.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.header != FORWARDED_FOR && self.hops == 0 && self.trusted.is_none() {
            return Err(ConfigError::new(format!(
                "{} is read only from trusted proxies, and none is named; add `trusted_proxies`, or start from \
                 `ClientIp::behind`",
                self.header
            )));
        }
        named::check_header(&self.header)
    }

    /// Whether a peer at `address` is a trusted proxy. With [hops](Self::behind_hops), every peer is.
    pub(crate) fn trusts(&self, address: IpAddr) -> bool {
        self.trusts_at(0, address)
    }

    /// Whether any proxy is trusted.
    pub(crate) fn trusts_any(&self) -> bool {
        self.hops > 0 || self.trusted.as_ref().is_some_and(|trusted| !trusted.is_empty())
    }

    pub(crate) fn header_name(&self) -> &HeaderName {
        &self.header
    }

    /// `distance` is how many proxies stand between `address` and us.
    fn trusts_at(&self, distance: usize, address: IpAddr) -> bool {
        let address = address.to_canonical();
        distance < self.hops.into() || self.trusted.as_ref().is_some_and(|trusted| trusted.contains(address))
    }

    /// The client's address, or `None` if the server has not said who the [peer](crate::PeerAddr) is.
    pub fn address(&self, request: &Parts) -> Option<IpAddr> {
        self.client(request).map(|client| client.address)
    }

    /// The key that the layer uses for a client at `address`.
    pub fn key(&self, address: IpAddr) -> Key {
        Key::network(address, self.prefixes)
    }

    pub(crate) fn trusted(&self) -> impl Iterator<Item = ipnet::IpNet> {
        self.trusted.iter().flat_map(Networks::iter)
    }

    pub(crate) fn hops(&self) -> u8 {
        self.hops
    }

    pub(crate) fn client(&self, request: &Parts) -> Option<Client> {
        let (Some(peer), headers) = (peer(&request.extensions), &request.headers) else {
            self.watch.no_peer();
            return None;
        };
        if !self.trusts(peer) {
            self.watch.untrusted_peer(peer, &self.header, headers);
            return Some(Client { address: peer, is_stand_in: false });
        }
        if headers.contains_key(&self.header) {
            return Some(forwarded::with_hops(headers, &self.header, |hops| self.walk(peer, hops)));
        }
        let other = forwarded::KNOWN_HEADERS.into_iter().find(|name| headers.contains_key(*name));
        match other {
            Some(other) => self.watch.other_header(peer, &self.header, other),
            None => self.watch.no_header(peer, &self.header),
        }
        // With no forwarding header at all, the request is the proxy's own, as a health check is.
        Some(Client { address: peer, is_stand_in: other.is_some() })
    }

    /// Goes past the trusted hops. It stops at an unreadable one, as nobody trusted vouches for what lies beyond.
    fn walk(&self, peer: IpAddr, hops: &mut dyn Iterator<Item = Option<IpAddr>>) -> Client {
        let mut client = Client { address: peer, is_stand_in: true };
        let mut hops = (1..).zip(hops);
        while let Some((distance, hop)) = hops.next() {
            let Some(address) = hop else {
                client.is_stand_in = true;
                break;
            };
            client = Client { address, is_stand_in: false };
            if !self.trusts_at(distance, address) {
                self.watch.chain(address, || hops.next()?.1);
                break;
            }
        }
        if client.is_stand_in {
            self.watch.unreadable(peer, &self.header);
        }
        client
    }
}
