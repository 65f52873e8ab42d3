//! What a rule reads from a request: the client's address, and the key.

mod client_ip;
mod forwarded;
mod key_by;
mod lookup;
mod peer;
mod secret;

use std::{cell::OnceCell, net::IpAddr};

use http::request::Parts;

pub use self::{
    client_ip::ClientIp,
    key_by::{KeyBy, KeyExtractor},
    lookup::BoxError,
    peer::PeerAddr,
};
pub(crate) use self::{client_ip::parse_networks, key_by::Found, lookup::Lookup};
use crate::key::Key;

/// A request, and its client's address once somebody has needed it.
pub(crate) struct Incoming<'a> {
    pub(crate) parts: &'a Parts,
    client_ip: &'a ClientIp,
    address: OnceCell<Option<IpAddr>>,
}

impl<'a> Incoming<'a> {
    pub(crate) fn new(parts: &'a Parts, client_ip: &'a ClientIp) -> Self {
        Self { parts, client_ip, address: OnceCell::new() }
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        *self.address.get_or_init(|| self.client_ip.address(self.parts))
    }

    pub(crate) fn ip_key(&self) -> Option<Key> {
        self.address().map(|address| self.client_ip.key(address))
    }
}
