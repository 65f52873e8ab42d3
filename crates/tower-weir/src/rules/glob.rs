//! The pattern that a header's or a query parameter's value must match.

use std::fmt;

use ipnet::IpNet;
use wildcard::{Wildcard, WildcardBuilder};

use super::coverage::Coverage;
use crate::{
    extract::named::{Sighting, is_encoded, names_a_credential},
    model::{ConfigError, quote},
};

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
