use std::cell::OnceCell;

use http::request::Parts;

use super::client_ip::{Client, ClientIp};
use crate::model::Key;

/// A request's head. Its client's address is worked out once, when a rule first needs it.
pub(crate) struct Incoming<'a> {
    pub(crate) parts: &'a Parts,
    client_ip: &'a ClientIp,
    client: OnceCell<Option<Client>>,
}

impl<'a> Incoming<'a> {
    pub(crate) fn new(parts: &'a Parts, client_ip: &'a ClientIp) -> Self {
        Self { parts, client_ip, client: OnceCell::new() }
    }

    pub(crate) fn client(&self) -> Option<Client> {
        *self.client.get_or_init(|| self.client_ip.client(self.parts))
    }

    pub(crate) fn ip_key(&self) -> Option<Key> {
        self.client().map(|client| self.client_ip.key(client.address))
    }
}
