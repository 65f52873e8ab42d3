//! The keys that only the gateway reads. They are kept as text, so that an application can load the same file.

use std::fmt::Display;

use super::document::{self, GATEWAY_KEYS, Table, unknown_key};
use crate::model::{ConfigError, quote};

#[derive(Clone)]
pub(crate) struct GatewayKeys {
    settings: Vec<Setting>,
    /// The file and line of `[envoy]`, if there is one.
    envoy: Option<String>,
}

#[derive(Clone)]
struct Setting {
    /// Such as `listen` or `envoy.rules`.
    key: String,
    /// The file and the line.
    location: String,
    unexpanded: String,
}

impl GatewayKeys {
    pub(super) fn read(top: &Table<'_>) -> Result<Self, ConfigError> {
        let mut settings = Vec::new();
        for (key, field) in GATEWAY_KEYS.into_iter().filter_map(|key| Some((key, top.get(key)?))) {
            let unexpanded = field.raw_text()?.to_owned();
            settings.push(Setting { key: key.to_owned(), location: field.location(), unexpanded });
        }
        for (key, field) in top.read("envoy", |envoy| envoy.fields())?.unwrap_or_default() {
            let unexpanded = field.raw_text_or_flag()?.to_owned();
            settings.push(Setting { key: format!("envoy.{key}"), location: field.location(), unexpanded });
        }
        Ok(Self { settings, envoy: top.get("envoy").map(|envoy| envoy.location()) })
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

    pub(crate) fn check_envoy(&self, known: &[&str], required: &[(&str, &str)]) -> Result<(), ConfigError> {
        let Some(section) = &self.envoy else { return Ok(()) };
        let given = || {
            self.settings.iter().filter_map(|setting| Some((setting.key.strip_prefix("envoy.")?, setting)))
        };
        if let Some((key, setting)) = given().find(|(key, _)| !known.contains(key)) {
            return Err(unknown_key(&setting.location, key, known));
        }
        match required.iter().find(|(wanted, _)| given().all(|(key, _)| key != *wanted)) {
            Some((key, example)) => Err(ConfigError::new(format!(
                "{section}: envoy: `{key}` is missing; add {key} = {example:?}"
            ))),
            None => Ok(()),
        }
    }
}
