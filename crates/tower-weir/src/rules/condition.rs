//! What a route can ask of a request besides its path and its method.

use std::fmt;

use http::{HeaderName, header::HOST};

use super::{coverage::Coverage, glob::Glob};
use crate::{
    extract::{Incoming, Networks, hosts, named, plain_host},
    model::ConfigError,
};

#[derive(Clone, Debug)]
pub(crate) enum Condition {
    /// Any of these names. One that starts with a dot stands for all below it.
    Hosts(Vec<String>),
    Header(HeaderName, Glob),
    Query(String, Glob),
    Clients(Networks),
}

pub(super) fn host_pattern(text: &str) -> Result<String, ConfigError> {
    let host = plain_host(text);
    let name = host.strip_prefix("*.").unwrap_or(&host);
    let is_name = name.contains(char::is_alphanumeric)
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.[]:".contains(&byte));
    if !is_name || text.contains('/') || host.len() + 1 < text.trim().len() {
        let fix = r#"write a name alone, in ASCII, such as "api.example.com" or "*.example.com"; for all, name none"#;
        return Err(ConfigError::invalid("host", text, fix));
    }
    Ok(host.trim_start_matches('*').to_owned())
}

pub(super) fn is_among(host: &str, names: &[String]) -> bool {
    names.iter().any(|name| if name.starts_with('.') { host.ends_with(name) } else { host == name })
}

impl Condition {
    /// A request that gives several values has a reading for each.
    pub(super) fn covers(&self, request: &Incoming<'_>) -> Coverage {
        let parts = request.parts;
        match self {
            Self::Hosts(names) => Coverage::of(hosts(parts).map(|host| is_among(&host, names))),
            Self::Header(name, glob) => glob.covers(named::header(&parts.headers, name), |line| line),
            Self::Query(name, glob) => glob.covers(named::query(parts, name), |value| value.as_bytes()),
            Self::Clients(networks) => match request.client().filter(|client| client.is_in(networks)) {
                // A proxy's looser limit must not pass to the clients whose addresses it failed to give.
                Some(client) if client.is_stand_in => Coverage::SomeReading,
                Some(_) => Coverage::EveryReading,
                None => Coverage::None,
            },
        }
    }

    pub(super) fn header(&self) -> Option<HeaderName> {
        match self {
            Self::Hosts(_) => Some(HOST),
            Self::Header(name, _) => Some(name.clone()),
            Self::Query(..) | Self::Clients(_) => None,
        }
    }
}

/// What a request needs, in words.
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosts(names) => {
                let names = names
                    .iter()
                    .map(|name| if name.starts_with('.') { format!("*{name}") } else { name.clone() });
                write!(f, "the host {}", Vec::from_iter(names).join(" or "))
            }
            Self::Header(name, glob) => write!(f, "the header {name} = {glob:?}"),
            Self::Query(name, glob) => {
                write!(f, "the query parameter {} = {glob:?}", name.escape_debug())
            }
            Self::Clients(networks) => write!(
                f,
                "a client in {}",
                Vec::from_iter(networks.iter().map(|network| network.to_string())).join(" or ")
            ),
        }
    }
}
