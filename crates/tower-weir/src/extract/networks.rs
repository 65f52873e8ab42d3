//! Sets of networks, in which an address is found by bisection.

use std::{net::IpAddr, sync::Arc};

use ipnet::{IpNet, Ipv4Net};

use crate::model::ConfigError;

/// In order, and with none inside another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks(Arc<[IpNet]>);

impl Networks {
    pub(crate) fn parse(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        texts.into_iter().map(|text| parse(text.as_ref())).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = IpNet> {
        self.0.iter().copied()
    }

    /// Whether all of an address or a network is in the set.
    pub(crate) fn contains(&self, wanted: impl Into<IpNet>) -> bool {
        let wanted = wanted.into();
        self.overlapping(wanted).is_some_and(|network| network.contains(&wanted))
    }

    /// A network that shares an address with `other`.
    pub(crate) fn overlapping(&self, other: IpNet) -> Option<IpNet> {
        let after = self.0.partition_point(|network| network.network() <= other.broadcast());
        self.0[..after].last().copied().filter(|network| network.broadcast() >= other.network())
    }
}

impl FromIterator<IpNet> for Networks {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let mut networks = Vec::from_iter(networks.into_iter().map(|network| network.trunc()));
        networks.sort_unstable_by_key(|network| (network.network(), network.prefix_len()));
        networks.dedup_by(|later, earlier| earlier.contains(&*later));
        Self(networks.into())
    }
}

fn parse(text: &str) -> Result<IpNet, ConfigError> {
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
