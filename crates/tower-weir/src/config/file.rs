use std::{fmt, path::Path};

use super::{
    document::{Document, ENVOY_KEYS, GATEWAY_KEYS, read_file},
    expand,
    rules::{self, Remark},
    store::Store,
};
use crate::{
    limiter::Limiter,
    model::{ConfigError, quote},
    rules::Rules,
    tools::{StoreReport, examine},
};

const SECTIONS: [&str; 6] = ["envoy", "store", "client_ip", "response", "exempt", "limit"];

/// A rules file that has been read and checked.
#[derive(Clone)]
pub struct Config {
    rules: Rules,
    store: Store,
    remarks: Vec<Remark>,
    needs_response: Option<String>,
    gateway_settings: Vec<GatewaySetting>,
}

/// One of the gateway's keys, which is not read until the gateway asks for it.
#[derive(Clone)]
struct GatewaySetting {
    key: String,
    /// The file and the line.
    location: String,
    unexpanded: String,
}

impl Config {
    /// Reads a file, and expands `${VAR}` from the environment. Certificate paths are relative to the
    /// file.
    ///
    /// # Errors
    ///
    /// With the file, the line, the cause and the likely fix. A file may have up to 16 MiB and 10,000
    /// limits.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let name = path.display().to_string();
        let bytes = read_file(path)
            .map_err(|error| ConfigError::new(format!("{name}: cannot read the file: {error}")))?;
        Self::from_bytes(&bytes, &name, path.parent().unwrap_or(Path::new("")))
    }

    /// Reads the text of a file, as [`load`](Self::load) does.
    ///
    /// # Errors
    ///
    /// As for `load`.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::from_bytes(text.as_bytes(), "<rules>", Path::new(""))
    }

    /// The rules, for [`RateLimitLayer::new`](crate::RateLimitLayer::new) or
    /// [`set_rules`](crate::RateLimitLayer::set_rules).
    pub fn rules(&self) -> Rules {
        self.rules.clone()
    }

    /// A new limiter on the file's `[store]`. Keep it across reloads, as counts in memory live in it.
    ///
    /// # Errors
    ///
    /// As for [`Limiter::redis`], though loading has checked the same things.
    pub fn limiter(&self) -> Result<Limiter, ConfigError> {
        self.store.limiter()
    }

    /// Whether the file names a Redis.
    pub fn uses_redis(&self) -> bool {
        self.store.uses_redis()
    }

    /// Whether the two files have the same `[store]`. If not, swapping the rules is not enough.
    pub fn same_store(&self, other: &Self) -> bool {
        self.store == other.store
    }

    /// Gives a running `limiter` this file's credentials and certificates, for its next connection. Call it
    /// when you reload. A server that the file no longer names keeps its old ones.
    pub fn renew_credentials(&self, limiter: &Limiter) {
        if let (Ok(Some(redis)), Some(store)) = (self.store.redis(), limiter.redis_store()) {
            store.renew_logins(&redis);
        }
    }

    /// Whether `[store]` differs from that of the `running` file in more than
    /// [`renew_credentials`](Self::renew_credentials) can change.
    pub fn needs_new_limiter(&self, running: &Self) -> bool {
        !self.store.is_same_but_for_logins(&running.store)
    }

    /// What was accepted and is probably a mistake, each with its file and line. The layer and the
    /// limiter log the same when they are made.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.remarks.iter().filter(|remark| remark.is_warning).map(|remark| remark.text.as_str())
    }

    /// What is often meant in another way, and may well be right.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.remarks.iter().filter(|remark| !remark.is_warning).map(|remark| remark.text.as_str())
    }

    /// The first limit that works only where the response is seen, with its file and line. That is one with
    /// `count_statuses` or with slots, which a service that only answers a proxy's questions cannot enforce.
    pub fn needs_response(&self) -> Option<&str> {
        self.needs_response.as_deref()
    }

    /// Connects to the file's `[store]`, and tries the real script there on counters of its own.
    ///
    /// # Errors
    ///
    /// As for [`limiter`](Self::limiter). Whatever is wrong with Redis is in the report.
    pub async fn examine_store(&self) -> Result<StoreReport, ConfigError> {
        Ok(examine::examine(&self.limiter()?, &self.rules, self.store.uses_system_clock()).await)
    }

    /// One of the gateway's keys, such as `listen` or `envoy.rules`, expanded and then
    /// read by `parse`. They are not looked at until then, so an application can ignore them.
    ///
    /// # Errors
    ///
    /// If a variable is not set, or with the error from `parse`, and with the file and line.
    pub fn gateway_setting<T, E: fmt::Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(setting) = self.gateway_settings.iter().find(|setting| setting.key == key) else {
            return Ok(None);
        };
        let parsed = expand::parse(&setting.unexpanded, |value| {
            // The message is not ours, and may quote the value with or without the spaces around it.
            let explain = |error: E| error.to_string().replace(&quote(value), &quote(value.trim()));
            parse(value).map_err(|error| ConfigError::quoting(value.trim(), |_| explain(error)))
        });
        parsed.map(Some).map_err(|error| ConfigError::new(format!("{}: {key}: {error}", setting.location)))
    }

    fn from_bytes(bytes: &[u8], name: &str, folder: &Path) -> Result<Self, ConfigError> {
        let document = Document::new(bytes, name)?;
        let tree = document.parse()?;
        let top = document.top(&tree, &[&GATEWAY_KEYS[..], &SECTIONS].concat())?;
        let mut gateway_settings = Vec::new();
        for key in GATEWAY_KEYS {
            if let Some(field) = top.get(key) {
                let unexpanded = field.raw_text()?.to_owned();
                gateway_settings.push(GatewaySetting {
                    key: key.to_owned(),
                    location: field.location(),
                    unexpanded,
                });
            }
        }
        if let Some(envoy) = top.read("envoy", |field| field.table(&ENVOY_KEYS))? {
            envoy.require("listen", r#""127.0.0.1:8081""#)?;
            envoy.require("rules", r#""ratelimit""#)?;
            for (key, field) in ENVOY_KEYS.into_iter().filter_map(|key| Some((key, envoy.get(key)?))) {
                let unexpanded = field.raw_text_or_flag()?.to_owned();
                gateway_settings.push(GatewaySetting {
                    key: format!("envoy.{key}"),
                    location: field.location(),
                    unexpanded,
                });
            }
        }
        let mut store_warnings = Vec::new();
        let store = Store::read(&top, folder, &mut store_warnings)?;
        let rules::Read { rules, mut remarks, needs_response } = rules::read(&top)?;
        // Envoy's limits are in files of their own.
        if top.get("envoy").is_some()
            && rules.is_empty()
            && ["upstream", "forward_auth"].iter().all(|key| top.get(key).is_none())
        {
            remarks.clear();
        }
        remarks.extend(store_warnings.into_iter().map(|text| Remark { is_warning: true, text }));
        Ok(Self { rules, store, remarks, needs_response, gateway_settings })
    }
}

/// Leaves out the store and the settings, which can hold passwords.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("rules", &self.rules).finish_non_exhaustive()
    }
}
