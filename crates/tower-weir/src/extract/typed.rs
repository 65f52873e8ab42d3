//! Keys from values as a person types them, in the rules file or after a command.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    authorization,
    client_ip::ClientIp,
    host::plain_host,
    key_by::{KeyBy, Kind},
    named::is_encoded,
    route::plain_parameter,
};
use crate::model::Key;

impl KeyBy {
    /// The key that a request with these `values` has. It takes one for each part that needs one.
    pub(crate) fn read(&self, values: &mut dyn Iterator<Item = &str>, client_ip: &ClientIp) -> Option<Key> {
        let mut next = || values.next().map(str::trim).filter(|value| !value.is_empty());
        let parameter = |value: &str| plain_parameter(&value.to_lowercase().replace('/', "%2f")).to_owned();
        Some(match &self.0 {
            Kind::Ip => client_ip.read(next()?)?,
            Kind::Global => Key::global(),
            Kind::Host => Key::id(plain_host(next().filter(|host| !host.contains('/'))?)),
            Kind::PathParameter(_) => Key::id(parameter(next()?)),
            Kind::PathSecret(_) => Key::secret(parameter(next()?)),
            Kind::HeaderId(_) | Kind::PlanId(_) => Key::id(next()?),
            Kind::Route => Key::route(next()?),
            Kind::Header(name) => Key::secret(authorization::header_value(name, next()?.as_bytes())?),
            // A token is often pasted with its scheme.
            Kind::Bearer => {
                let text = next()?.as_bytes();
                let with_scheme = authorization::bearer(text).filter(|token| !token.is_empty());
                Key::secret(with_scheme.or_else(|| authorization::token(text))?)
            }
            Kind::Query(_) | Kind::Cookie(_) => Key::secret(next()?),
            Kind::Extension { .. } | Kind::Closure(_) | Kind::Lookup(_) | Kind::Extractor(_) => return None,
            Kind::Tuple(all) => {
                Key::tuple(all.iter().map(|by| by.read(values, client_ip)).collect::<Option<Vec<_>>>()?)
            }
        })
    }

    pub(crate) fn is_host(&self) -> bool {
        matches!(self.0, Kind::Host)
    }

    pub(crate) fn is_tuple(&self) -> bool {
        matches!(self.0, Kind::Tuple(_))
    }
}

impl ClientIp {
    /// The key of an address, or of a network that is one client.
    pub(crate) fn read(&self, text: &str) -> Option<Key> {
        if let Ok(address) = text.trim().parse::<IpAddr>() {
            return Some(self.key(address));
        }
        let network: IpNet = text.trim().parse().ok()?;
        Some(self.key(network.network())).filter(|key| *key == self.key(network.broadcast()))
    }

    /// What a plain `value` looks like, if that is not one key. Taken as a key's text, it would match nobody.
    pub(crate) fn doubt(&self, value: &str) -> Option<&'static str> {
        let value = value.trim();
        if Key::from_stored(value).is_ok() && value != "global" {
            Some("a key as `top` shows it")
        } else if value.starts_with('*') || value.ends_with('*') {
            Some("a pattern")
        } else if value.parse::<IpNet>().is_ok() && self.read(value).is_none() {
            Some("a network")
        } else if is_encoded(value) {
            Some("percent-encoded text")
        } else {
            None
        }
    }
}
