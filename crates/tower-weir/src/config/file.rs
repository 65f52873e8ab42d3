use std::{fmt, path::Path};

use super::{
    document::{Document, GATEWAY_KEYS, read_file},
    gateway::{self, GatewayKeys},
    reader::Reader,
    rules,
    store::Store,
};
use crate::{
    limiter::Limiter,
    model::{ConfigError, Diagnostic, Limit},
    rules::Rules,
    tools::{StoreReport, examine},
};

const SECTIONS: [&str; 5] = ["store", "client_ip", "response", "exempt", "limit"];

/// A rules file that has been read and checked.
#[derive(Clone)]
pub struct Config {
    rules: Rules,
    pub(crate) store: Store,
    diagnostics: Vec<Diagnostic>,
    pub(crate) needs: Vec<(rules::Need, String)>,
    pub(crate) gateway: GatewayKeys,
}

impl Config {
    /// Reads a file, and expands `${VAR}` from the environment. Certificate paths are relative to the
    /// file.
    ///
    /// # Errors
    ///
    /// With the file, the line, the cause and the likely fix. A file may have up to 16 MiB, 10,000
    /// limits, 100,000 tables and 2,000,000 words and signs.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_for(path.as_ref(), Reader::Application)
    }

    pub(crate) fn load_for(path: &Path, reader: Reader) -> Result<Self, ConfigError> {
        let name = path.display().to_string();
        let bytes = read_file(path)
            .map_err(|error| ConfigError::new(format!("{name}: cannot read the file: {error}")))?;
        Self::from_bytes(&bytes, &name, path.parent().unwrap_or(Path::new("")), reader)
    }

    /// Reads the text of a file, as [`load`](Self::load) does.
    ///
    /// # Errors
    ///
    /// As for `load`.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::from_bytes(text.as_bytes(), "<rules>", Path::new(""), Reader::Application)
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
        self.store.limiter(Limiter::builder(), None)
    }

    /// Gives a running `limiter` this file's credentials and certificates, for its next connection. Call it
    /// when you reload. A server that the file no longer names keeps its old ones.
    pub fn renew_credentials(&self, limiter: &Limiter) {
        if let (Ok(Some(redis)), Some(store)) = (self.store.redis(), limiter.redis_store()) {
            store.renew_logins(&redis);
        }
    }

    /// What was accepted and may be a mistake, each with its file and line. The layer and the limiter log the warnings
    /// among them when they are made.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.diagnostics
    }

    /// Connects to the file's `[store]`, and tries the real script there on counters of its own.
    ///
    /// # Errors
    ///
    /// As for [`limiter`](Self::limiter). Whatever is wrong with Redis is in the report.
    pub async fn examine_store(&self) -> Result<StoreReport, ConfigError> {
        self.examine_store_with(Vec::new()).await
    }

    /// The same, for the file's limits and these others.
    pub(crate) async fn examine_store_with(
        &self,
        mut limits: Vec<Limit>,
    ) -> Result<StoreReport, ConfigError> {
        limits.extend(self.rules.limits().cloned());
        Ok(examine::examine(&self.limiter()?, &limits, self.store.uses_system_clock()).await)
    }

    fn from_bytes(bytes: &[u8], name: &str, folder: &Path, reader: Reader) -> Result<Self, ConfigError> {
        let document = Document::new(bytes, name)?;
        let tree = document.parse()?;
        let top = document.top(&tree, &[&GATEWAY_KEYS[..], &gateway::SECTIONS, &SECTIONS].concat())?;
        let gateway = GatewayKeys::read(&top)?;
        let mut about_store = Vec::new();
        let store = Store::read(&top, folder, &mut about_store)?;
        let rules::Read { rules, mut diagnostics, needs } = rules::read(&top, reader)?;
        // Envoy's limits are in files of their own.
        if top.get("envoy").is_some()
            && rules.is_empty()
            && ["upstream", "forward_auth"].iter().all(|key| top.get(key).is_none())
        {
            diagnostics.clear();
        }
        diagnostics.extend(about_store);
        Ok(Self { rules, store, diagnostics, needs, gateway })
    }
}

/// Leaves out the store and the settings, which can hold passwords.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("rules", &self.rules).finish_non_exhaustive()
    }
}
