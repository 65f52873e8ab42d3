use std::{cell::OnceCell, net::IpAddr};

use http::request::Parts;

use super::client_ip::ClientIp;
use crate::key::Key;

/// A request's head. Its client's address is worked out once, when a rule first needs it.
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
