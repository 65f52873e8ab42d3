//! The rules file.
//!
//! ```toml
//! [store]
//! url = "${REDIS_URL}"
//!
//! [[limit]]
//! name = "api"
//! rate = "100/min"
//! ```
//!
//! ```no_run
//! # use tower_weir::{RateLimitLayer, config::Config};
//! let config = Config::load("weir.toml")?;
//! let layer = RateLimitLayer::new(config.limiter()?, config.rules());
//! # Ok::<(), tower_weir::ConfigError>(())
//! ```
//!
//! `docs/rules.md` in the repository lists every key.

mod document;
mod expand;
mod limit;
mod rules;
mod store;

use std::{fmt, fs::File, io::Read, path::Path};

use self::{document::Document, store::Store};
pub use crate::quota::parse::duration as parse_duration;
use crate::{error::ConfigError, limiter::Limiter, rules::Rules};

const MAX_BYTES: usize = 16 << 20;
const GATEWAY_KEYS: [&str; 4] = ["listen", "upstream", "upstream_timeout", "admin"];
const SECTIONS: [&str; 5] = ["store", "client_ip", "response", "exempt", "limit"];

/// A rules file that has been read and checked.
#[derive(Clone)]
pub struct Config {
    rules: Rules,
    store: Store,
    /// The gateway's keys, each with where it stands and its unexpanded value.
    settings: Vec<(&'static str, String, String)>,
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
        let bytes =
            read(path).map_err(|error| ConfigError::new(format!("{name}: cannot read the file: {error}")))?;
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

    /// One of the gateway's keys (`listen`, `upstream`, `upstream_timeout` and `admin`), expanded and then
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
        let Some((_, place, value)) = self.settings.iter().find(|(name, ..)| *name == key) else {
            return Ok(None);
        };
        let parsed =
            expand::parse(value, |value| parse(value).map_err(|error| ConfigError::new(error.to_string())));
        parsed.map(Some).map_err(|error| ConfigError::new(format!("{place}: {key}: {error}")))
    }

    fn from_bytes(bytes: &[u8], name: &str, folder: &Path) -> Result<Self, ConfigError> {
        let document = Document::new(bytes, name)?;
        let tree = document.parse()?;
        let top = document.top(&tree, &[&GATEWAY_KEYS[..], &SECTIONS].concat())?;
        let mut settings = Vec::new();
        for key in GATEWAY_KEYS {
            if let Some(field) = top.get(key) {
                settings.push((key, field.place(), field.raw_text()?.to_owned()));
            }
        }
        Ok(Self { store: Store::read(&top, folder)?, rules: rules::read(&top)?, settings })
    }
}

/// Reads one byte more than is allowed, so that an endless file ends too.
fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Leaves out the store and the settings, which can hold passwords.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("rules", &self.rules).finish_non_exhaustive()
    }
}
