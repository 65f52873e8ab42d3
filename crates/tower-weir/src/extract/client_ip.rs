use std::{
    net::IpAddr,
    sync::{Arc, Once},
};

use http::{HeaderName, header::FORWARDED, request::Parts};
use ipnet::{IpNet, Ipv4Net};

use super::{forwarded, peer::peer};
use crate::{
    error::ConfigError,
    key::{IPV6_PREFIX, Key},
};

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
    header: HeaderName,
    ipv6_prefix: u8,
    untrusted_warning: Arc<Once>,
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

    pub(crate) fn trusting(proxies: Vec<IpNet>) -> Self {
        Self {
            trusted: proxies.into(),
            header: HeaderName::from_static("x-forwarded-for"),
            ipv6_prefix: IPV6_PREFIX,
            untrusted_warning: Arc::new(Once::new()),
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

    /// Whether `address` is a trusted proxy.
    pub fn trusts(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.trusted.iter().any(|network| network.contains(&address))
    }

    /// The client's address, or `None` if the server has not said who the [peer](crate::PeerAddr) is.
    pub fn address(&self, request: &Parts) -> Option<IpAddr> {
        let peer = peer(&request.extensions)?;
        if !self.trusts(peer) {
            if !self.untrusted_warning.is_completed() && request.headers.contains_key(&self.header) {
                self.untrusted_warning.call_once(|| {
                    tracing::warn!(
                        %peer,
                        header = %self.header,
                        "ignoring a forwarding header from an untrusted peer; if it is your proxy, add it to the trusted proxies"
                    );
                });
            }
            return Some(peer);
        }
        let lines = request.headers.get_all(&self.header).iter().rev().map(|line| line.as_bytes());
        Some(match self.header == FORWARDED {
            true => self.walk(peer, lines.flat_map(forwarded::forwarded_hops)),
            false => self.walk(peer, lines.flat_map(forwarded::plain_hops)),
        })
    }

    /// The key that the layer uses for a client at `address`.
    pub fn key(&self, address: IpAddr) -> Key {
        Key::network(address, self.ipv6_prefix)
    }

    /// Stops at an unreadable hop, as nobody trusted vouches for what lies beyond it.
    fn walk(&self, peer: IpAddr, hops: impl Iterator<Item = Option<IpAddr>>) -> IpAddr {
        let mut nearest = peer;
        for hop in hops.map_while(|hop| hop) {
            nearest = hop;
            if !self.trusts(hop) {
                break;
            }
        }
        nearest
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
