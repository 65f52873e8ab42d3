//! The keys that only the gateway reads. They are kept as text, so that an application can load the same file.

use std::fmt::Display;

use super::document::{self, Field, GATEWAY_KEYS, Table, unknown_key};
use crate::model::{ConfigError, quote};

/// The tables whose keys the gateway knows.
pub(super) const SECTIONS: [&str; 5] = ["console", "envoy", "lookup", "notify", "upstream_headers"];

#[derive(Clone, Default)]
pub(crate) struct GatewayKeys {
    settings: Vec<Setting>,
    /// Each section's name, with its file and line.
    sections: Vec<(&'static str, String)>,
}

#[derive(Clone)]
struct Setting {
    /// Such as `listen`, `envoy.rules` or `lookup.headers.authorization`.
    key: String,
    /// The file and the line.
    location: String,
    unexpanded: String,
}

impl GatewayKeys {
    pub(super) fn read(top: &Table<'_>) -> Result<Self, ConfigError> {
        let mut keys = Self::default();
        for (key, field) in GATEWAY_KEYS.into_iter().filter_map(|key| Some((key, top.get(key)?))) {
            keys.add(key.to_owned(), field, field.raw_text()?);
        }
        for (name, section) in SECTIONS.into_iter().filter_map(|name| Some((name, top.get(name)?))) {
            keys.sections.push((name, section.location()));
            for (key, field) in section.fields()? {
                match (name, key) {
                    // The rules read this one, as it can be a list.
                    ("lookup", "key") => {}
                    ("lookup" | "notify", "headers") => {
                        for (header, value) in field.fields()? {
                            keys.add(format!("{name}.headers.{header}"), value, value.raw_text()?);
                        }
                    }
                    _ => keys.add(format!("{name}.{key}"), field, field.raw_text_or_flag()?),
                }
            }
        }
        Ok(keys)
    }

    fn add(&mut self, key: String, field: Field<'_>, unexpanded: &str) {
        self.settings.push(Setting { key, location: field.location(), unexpanded: unexpanded.to_owned() });
    }

    pub(crate) fn get<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(setting) = self.settings.iter().find(|setting| setting.key == key) else { return Ok(None) };
        let parsed = document::parse_expanded(&setting.unexpanded, |value| {
            // The message is not ours, and may quote the value with or without the spaces around it.
            let explain = |error: E| error.to_string().replace(&quote(value), &quote(value.trim()));
            parse(value).map_err(|error| ConfigError::quoting(value.trim(), |_| explain(error)))
        });
        parsed.map(Some).map_err(|error| ConfigError::new(format!("{}: {key}: {error}", setting.location)))
    }

    /// The keys in a `table` such as `upstream_headers`, in the order of the file.
    pub(crate) fn keys_of<'a>(&'a self, table: &'a str) -> impl Iterator<Item = &'a str> {
        self.entries(table).map(|(key, _)| key)
    }

    fn entries<'a>(&'a self, table: &'a str) -> impl Iterator<Item = (&'a str, &'a Setting)> {
        self.settings
            .iter()
            .filter_map(move |setting| Some((setting.key.strip_prefix(table)?.strip_prefix('.')?, setting)))
    }

    pub(crate) fn check_section(
        &self,
        name: &str,
        known: &[&str],
        required: &[(&str, &str)],
    ) -> Result<(), ConfigError> {
        let Some((_, section)) = self.sections.iter().find(|(known, _)| *known == name) else {
            return Ok(());
        };
        let is_known = |key: &str| known.contains(&key.split_once('.').map_or(key, |(table, _)| table));
        if let Some((key, setting)) = self.entries(name).find(|(key, _)| !is_known(key)) {
            return Err(unknown_key(&setting.location, key, known));
        }
        match required.iter().find(|(wanted, _)| self.keys_of(name).all(|key| key != *wanted)) {
            Some((key, example)) => Err(ConfigError::new(format!(
                "{section}: {name}: `{key}` is missing; add {key} = {example:?}"
            ))),
            None => Ok(()),
        }
    }
}
