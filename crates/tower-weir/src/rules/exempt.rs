//! The requests that no rule sees.

use std::{fmt, net::IpAddr, sync::Arc};

use http::{
    Method,
    header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN},
    request::Parts,
};
use ipnet::IpNet;

use super::{method, path::Paths};
use crate::{extract::Incoming, key::embedded_ipv4};

pub(super) type Predicate = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;

#[derive(Default)]
pub(super) struct Exemptions {
    pub(super) paths: Paths,
    pub(super) networks: Vec<IpNet>,
    pub(super) preflights: bool,
    pub(super) predicates: Vec<Predicate>,
}

impl Exemptions {
    pub(super) fn cover(&self, request: &Incoming<'_>) -> bool {
        let parts = request.parts;
        self.cover_target(parts)
            || !self.networks.is_empty() && self.cover_client(request)
            || self.predicates.iter().any(|predicate| predicate(parts))
    }

    /// Whether the request is exempt whoever sends it.
    pub(super) fn cover_target(&self, parts: &Parts) -> bool {
        self.pattern_for(parts.uri.path()).is_some() || self.preflights && is_preflight(parts)
    }

    fn cover_client(&self, request: &Incoming<'_>) -> bool {
        // A proxy's exemption must not pass to the clients whose addresses it failed to give.
        let Some(client) = request.client().filter(|client| !client.is_stand_in) else { return false };
        let mut addresses =
            [Some(client.address), embedded_ipv4(client.address).map(IpAddr::V4)].into_iter().flatten();
        addresses.any(|address| self.networks.iter().any(|network| network.contains(&address)))
    }

    pub(super) fn pattern_for(&self, path: &str) -> Option<&str> {
        self.paths.find(path).iter().find(|hit| hit.in_every_reading).map(|hit| self.paths.text(hit.pattern))
    }
}

fn is_preflight(parts: &Parts) -> bool {
    parts.method == Method::OPTIONS
        && parts.headers.contains_key(ORIGIN)
        && parts.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        && method::overrides(parts).is_empty()
}

impl fmt::Debug for Exemptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { networks, preflights, .. } = self;
        f.debug_struct("Exemptions")
            .field("networks", networks)
            .field("preflights", preflights)
            .finish_non_exhaustive()
    }
}
