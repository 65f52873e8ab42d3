//! Warns, once for each, of the set-ups in which every client ends up sharing one budget.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{HeaderMap, HeaderName};
use parking_lot::Mutex;

use super::peer::NO_PEER;
use crate::observe::LogInterval;

/// A balancer has few addresses of its own. With more clients than this, the header is being read right.
const FEW_CLIENTS: usize = 3;
const MANY_ORIGINS: usize = 10;

#[derive(Debug)]
pub(super) struct ProxyWatch {
    no_peer: LogInterval,
    untrusted: Once,
    no_header: Once,
    other_header: Once,
    unreadable: Once,
    has_judged_chains: AtomicBool,
    chains: Mutex<Chains>,
}

#[derive(Debug, Default)]
struct Chains {
    clients: HashSet<IpAddr>,
    /// The addresses that stood just before a client's.
    origins: HashSet<IpAddr>,
}

impl ProxyWatch {
    pub(super) fn new() -> Self {
        Self {
            no_peer: LogInterval::new(),
            untrusted: Once::new(),
            no_header: Once::new(),
            other_header: Once::new(),
            unreadable: Once::new(),
            has_judged_chains: AtomicBool::new(false),
            chains: Mutex::default(),
        }
    }

    pub(super) fn no_peer(&self) {
        if self.no_peer.is_due() {
            tracing::error!("{NO_PEER}");
        }
    }

    pub(super) fn untrusted_peer(&self, peer: IpAddr, header: &HeaderName, headers: &HeaderMap) {
        if !self.untrusted.is_completed() && headers.contains_key(header) {
            self.untrusted.call_once(|| {
                tracing::warn!(
                    %peer,
                    %header,
                    "ignoring a forwarding header from an untrusted peer; if it is your proxy, add it to the trusted proxies"
                );
            });
        }
    }

    pub(super) fn no_header(&self, peer: IpAddr, header: &HeaderName) {
        self.no_header.call_once(|| {
            tracing::warn!(
                %peer,
                %header,
                "a trusted proxy sent no forwarding header; unless that was its own health check, its clients share \
                 one budget until it sets the header"
            );
        });
    }

    pub(super) fn other_header(&self, peer: IpAddr, header: &HeaderName, sent: &str) {
        self.other_header.call_once(|| {
            tracing::warn!(
                %peer,
                %header,
                sent,
                "a trusted proxy sent only another forwarding header, so its clients share one budget; name that one \
                 as `header` in [client_ip], or in `ClientIp::header`"
            );
        });
    }

    pub(super) fn unreadable(&self, peer: IpAddr, header: &HeaderName) {
        self.unreadable.call_once(|| {
            tracing::warn!(
                %peer,
                %header,
                "a trusted proxy sent no readable address in its forwarding header, so such clients share one budget"
            );
        });
    }

    /// Notes the client that a chain came to. `origin` gives the address before it in the chain.
    pub(super) fn chain(&self, client: IpAddr, origin: impl FnOnce() -> Option<IpAddr>) {
        if self.has_judged_chains.load(Relaxed) {
            return;
        }
        let Some(mut chains) = self.chains.try_lock() else { return };
        chains.clients.insert(client);
        chains.origins.extend(origin());
        if chains.clients.len() > FEW_CLIENTS {
            self.has_judged_chains.store(true, Relaxed);
        } else if chains.origins.len() >= MANY_ORIGINS && !self.has_judged_chains.swap(true, Relaxed) {
            tracing::warn!(
                %client,
                "many different forwarding chains all come to one client, so they share one budget; if that address is \
                 your load balancer's, add it to the trusted proxies"
            );
        }
    }
}
