//! The requests that no rule sees.

use std::{fmt, sync::Arc};

use http::{
    Method,
    header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN},
    request::Parts,
};

use super::{
    method,
    path::{Paths, has_extension},
};
use crate::extract::{Incoming, Networks};

pub(super) type Predicate = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;

#[derive(Default)]
pub(super) struct Exemptions {
    pub(super) paths: Paths,
    pub(super) networks: Networks,
    pub(super) extensions: Vec<String>,
    pub(super) preflights: bool,
    pub(super) predicates: Vec<Predicate>,
}

/// Why no rule sees a request.
pub(super) enum Exemption<'a> {
    /// Its path matches this pattern.
    Path(&'a str),
    Preflight,
    Client,
    Predicate,
}

impl Exemptions {
    pub(super) fn is_empty(&self) -> bool {
        let Self { paths, networks, extensions, preflights, predicates } = self;
        paths.all().next().is_none()
            && networks.is_empty()
            && extensions.is_empty()
            && !preflights
            && predicates.is_empty()
    }

    #[inline]
    pub(super) fn find(&self, request: &Incoming<'_>) -> Option<Exemption<'_>> {
        if let Some(exemption) = self.of_target(request.parts) {
            Some(exemption)
        } else if !self.networks.is_empty() && self.cover_client(request) {
            Some(Exemption::Client)
        } else {
            self.predicates.iter().any(|predicate| predicate(request.parts)).then_some(Exemption::Predicate)
        }
    }

    /// The exemption that the request has whoever sends it.
    pub(super) fn of_target(&self, parts: &Parts) -> Option<Exemption<'_>> {
        let preflight = || (self.preflights && is_preflight(parts)).then_some(Exemption::Preflight);
        self.pattern_for(parts).map(Exemption::Path).or_else(preflight)
    }

    fn cover_client(&self, request: &Incoming<'_>) -> bool {
        // A proxy's exemption must not pass to the clients whose addresses it failed to give.
        request.client().is_some_and(|client| !client.is_stand_in && client.is_in(&self.networks))
    }

    /// Whether the request is for a static file, which only the rules that have paths see.
    pub(super) fn cover_extension(&self, parts: &Parts) -> bool {
        !self.extensions.is_empty()
            && matches!(parts.method, Method::GET | Method::HEAD)
            && has_extension(parts.uri.path(), &self.extensions)
            && method::overrides(parts).is_empty()
    }

    fn pattern_for(&self, parts: &Parts) -> Option<&str> {
        self.paths.find(parts).iter().find(|hit| hit.in_every_reading).map(|hit| self.paths.text(hit.pattern))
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
