//! The requests that no rule sees.

use std::{fmt, sync::Arc};

use http::{
    Method,
    header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN},
    request::Parts,
};
use ipnet::IpNet;

use super::path::Paths;
use crate::extract::Incoming;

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
        self.pattern_for(parts.uri.path()).is_some()
            || self.preflights && is_preflight(parts)
            || self
                .networks
                .iter()
                .any(|network| request.address().is_some_and(|address| network.contains(&address)))
            || self.predicates.iter().any(|predicate| predicate(parts))
    }

    pub(super) fn pattern_for(&self, path: &str) -> Option<&str> {
        self.paths.find(path).iter().find(|hit| hit.in_every_reading).map(|hit| self.paths.text(hit.pattern))
    }
}

fn is_preflight(parts: &Parts) -> bool {
    parts.method == Method::OPTIONS
        && parts.headers.contains_key(ORIGIN)
        && parts.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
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
