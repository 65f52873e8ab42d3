use std::{net::IpAddr, sync::Arc};

use http::{HeaderName, request::Parts};
use ipnet::{IpNet, Ipv4Net};

use super::{forwarded, peer::peer, proxy_watch::ProxyWatch};
use crate::model::{ConfigError, IPV6_PREFIX, Key, embedded_ipv4};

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
    trusted: Arc<[IpNet]>,
    /// So many proxies are trusted whatever their addresses, counted from the peer.
    hops: u8,
    header: HeaderName,
    ipv6_prefix: u8,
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
    pub(crate) fn is_in(self, networks: &[IpNet]) -> bool {
        let mut addresses =
            [Some(self.address), embedded_ipv4(self.address).map(IpAddr::V4)].into_iter().flatten();
        addresses.any(|address| networks.iter().any(|network| network.contains(&address)))
    }
}

impl Default for ClientIp {
    fn default() -> Self {
        Self::trusting(Vec::new())
    }
}

impl ClientIp {
    /// Trusts the proxies in these networks, written as `"10.0.0.0/8"` or as single addresses.
    ///
    /// # Errors
    ///
    /// If a network is malformed.
    pub fn behind(proxies: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        parse_networks(proxies).map(Self::trusting)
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

    pub(crate) fn trusting(proxies: Vec<IpNet>) -> Self {
        Self {
            trusted: proxies.into(),
            hops: 0,
            header: HeaderName::from_static("x-forwarded-for"),
            ipv6_prefix: IPV6_PREFIX,
            watch: Arc::new(ProxyWatch::new()),
        }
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
        self.ipv6_prefix = bits;
        Ok(self)
    }

    /// Whether a peer at `address` is a trusted proxy. With [hops](Self::behind_hops), every peer is.
    pub(crate) fn trusts(&self, address: IpAddr) -> bool {
        self.trusts_at(0, address)
    }

    /// Whether any proxy is trusted.
    pub(crate) fn trusts_any(&self) -> bool {
        self.hops > 0 || !self.trusted.is_empty()
    }

    pub(crate) fn header_name(&self) -> &HeaderName {
        &self.header
    }

    /// `distance` is how many proxies stand between `address` and us.
    fn trusts_at(&self, distance: usize, address: IpAddr) -> bool {
        let address = address.to_canonical();
        distance < self.hops.into() || self.trusted.iter().any(|network| network.contains(&address))
    }

    /// The client's address, or `None` if the server has not said who the [peer](crate::PeerAddr) is.
    pub fn address(&self, request: &Parts) -> Option<IpAddr> {
        self.client(request).map(|client| client.address)
    }

    /// The key that the layer uses for a client at `address`.
    pub fn key(&self, address: IpAddr) -> Key {
        Key::network(address, self.ipv6_prefix)
    }

    pub(crate) fn trusted(&self) -> &[IpNet] {
        &self.trusted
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

pub(crate) fn parse_networks(
    texts: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<IpNet>, ConfigError> {
    texts.into_iter().map(|text| parse_network(text.as_ref())).collect()
}

fn parse_network(text: &str) -> Result<IpNet, ConfigError> {
    const FIX: &str = r#"write an address or a CIDR, such as "10.0.0.0/8" or "2001:db8::/32""#;
    let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| ConfigError::invalid("network", text, FIX))?;
    // Addresses are unmapped before they are compared, so networks must be too.
    Ok(match (network.addr().to_canonical(), network) {
        (IpAddr::V4(address), IpNet::V6(mapped)) if mapped.prefix_len() >= 96 => {
            Ipv4Net::new(address, mapped.prefix_len() - 96).map_or(network, IpNet::V4)
        }
        _ => network,
    })
}
