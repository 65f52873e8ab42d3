//! What a route can ask of a request besides its path and its method.

use std::fmt;

use http::{HeaderName, header::HOST};
use ipnet::IpNet;
use wildcard::{Wildcard, WildcardBuilder};

use super::coverage::Coverage;
use crate::{
    extract::{
        Incoming, Networks, hosts,
        named::{self, Sighting, is_encoded, names_a_credential},
        plain_host,
    },
    model::{ConfigError, quote},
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

pub(super) const NO_NEGATION: &str =
    "a condition cannot say what is absent; give the other requests a limit that `replaces` this one";

/// A text in which `*` stands for any text, in any letter case.
#[derive(Clone)]
pub(crate) struct Glob {
    wildcard: Wildcard<'static>,
    /// What messages show, as the text itself may be a secret.
    shown: String,
}

impl Glob {
    /// The pattern for the values that have this `name`.
    pub(crate) fn new(name: &str, text: &str) -> Result<Self, ConfigError> {
        let shown = if names_a_credential(name) { "…" } else { text };
        let starts = [".*", "^", "~", "(?"].iter().any(|sign| text.starts_with(sign));
        let holds = ["|", "\\", ".+", "/.*", "]+", "]*"].iter().any(|sign| text.contains(sign));
        let is_sql = text.len() > 2 && text.starts_with('%') && text.ends_with('%');
        // A secret may hold any character, and is unlikely to start so.
        let is_regex = match shown == text {
            true => {
                starts
                    || holds
                    || is_sql
                    || text.ends_with('$')
                    || text.starts_with('/') && text.ends_with("/i")
            }
            false => {
                text.starts_with(".*")
                    || text.starts_with('^')
                    || text.ends_with(" .*")
                    || text.ends_with(".+")
            }
        };
        if is_regex {
            let fix = r#"it is no regular expression; write `*` for any text, as in "*bot*", and a limit for each alternative"#;
            return Err(ConfigError::invalid("pattern", shown, fix));
        }
        if text.starts_with('!') {
            return Err(ConfigError::invalid("pattern", shown, NO_NEGATION));
        } else if text.parse::<IpNet>().is_ok() {
            return Err(ConfigError::invalid(
                "pattern",
                shown,
                "it is compared as text; for a network, use `when.ips`",
            ));
        }
        let builder = WildcardBuilder::from_owned(text.into()).without_one_metasymbol().without_escape();
        let wildcard = builder
            .case_insensitive(true)
            .build()
            .map_err(|error| ConfigError::invalid("pattern", shown, error))?;
        Ok(Self { wildcard, shown: shown.to_owned() })
    }

    /// The same pattern, which the rules file has `written` so. What a variable holds is never shown.
    #[cfg(feature = "toml")]
    pub(crate) fn written(self, written: &str) -> Self {
        if written.contains("${") { Self { shown: written.to_owned(), ..self } } else { self }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.wildcard.pattern().is_empty()
    }

    /// Whether it ends as a regular expression would, as `curl.*` does. It may also be meant, as in `10.0.*`.
    pub(super) fn may_be_a_regex(&self) -> bool {
        self.shown
            .strip_suffix(".*")
            .is_some_and(|start| start.bytes().all(|byte| byte.is_ascii_alphabetic()))
    }

    pub(super) fn is_encoded(&self) -> bool {
        is_encoded(&self.shown)
    }

    /// Each value is a reading. So is none at all, unless one is written so that every server finds it.
    pub(super) fn covers<T>(
        &self,
        values: impl Iterator<Item = Sighting<T>>,
        bytes: fn(&T) -> &[u8],
    ) -> Coverage {
        let mut any_plain = false;
        let coverage = Coverage::of(values.map(|found| {
            any_plain |= found.is_plain;
            self.wildcard.is_match(bytes(&found.value))
        }));
        if any_plain { coverage } else { coverage.min(Coverage::SomeReading) }
    }
}

impl fmt::Debug for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quote(&self.shown))
    }
}
