//! What a route can ask of a request besides its path and its method.

use std::fmt;

use http::{HeaderName, header::HOST};
use ipnet::IpNet;
use wildcard::{Wildcard, WildcardBuilder};

use super::coverage::Coverage;
use crate::{
    extract::{Incoming, hosts, plain_host},
    model::{ConfigError, quote},
};

#[derive(Clone, Debug)]
pub(super) enum Condition {
    /// Any of these names. One that starts with a dot stands for all below it.
    Hosts(Vec<String>),
    Header(HeaderName, Glob),
    Query(String, Glob),
    Clients(Vec<IpNet>),
}

/// A text in which `*` stands for any text, in any letter case.
#[derive(Clone, Debug)]
pub(super) struct Glob(String, Wildcard<'static>);

impl Glob {
    pub(super) fn new(text: &str) -> Result<Self, ConfigError> {
        let builder = WildcardBuilder::from_owned(text.into()).without_one_metasymbol().without_escape();
        let glob = builder
            .case_insensitive(true)
            .build()
            .map_err(|error| ConfigError::invalid("pattern", text, error))?;
        Ok(Self(text.to_owned(), glob))
    }
}

pub(super) fn host_pattern(text: &str) -> Result<String, ConfigError> {
    let host = plain_host(text);
    let name = host.strip_prefix("*.").unwrap_or(&host);
    let is_name = !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.[]:".contains(&byte));
    if !is_name || text.contains('/') || host.len() + 1 < text.trim().len() {
        let fix = r#"write a name alone, in ASCII, such as "api.example.com" or "*.example.com""#;
        return Err(ConfigError::invalid("host", text, fix));
    }
    Ok(host.trim_start_matches('*').to_owned())
}

impl Condition {
    /// A request that gives several values has a reading for each.
    pub(super) fn covers(&self, request: &Incoming<'_>) -> Coverage {
        let parts = request.parts;
        match self {
            Self::Hosts(names) => {
                let matches = |host: String| {
                    names
                        .iter()
                        .any(|name| if name.starts_with('.') { host.ends_with(name) } else { host == *name })
                };
                Coverage::of(hosts(parts).map(matches))
            }
            Self::Header(name, glob) => Coverage::of(
                parts
                    .headers
                    .get_all(name)
                    .iter()
                    .map(|value| glob.1.is_match(value.as_bytes().trim_ascii())),
            ),
            Self::Query(name, glob) => {
                let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
                Coverage::of(
                    pairs.filter(|(key, _)| key == name).map(|(_, value)| glob.1.is_match(value.as_bytes())),
                )
            }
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
            Self::Header(name, glob) => write!(f, "the header {name} = {}", quote(&glob.0)),
            Self::Query(name, glob) => {
                write!(f, "the query parameter {} = {}", name.escape_debug(), quote(&glob.0))
            }
            Self::Clients(networks) => write!(
                f,
                "a client in {}",
                Vec::from_iter(networks.iter().map(IpNet::to_string)).join(" or ")
            ),
        }
    }
}
