//! The sections `[lookup]` and `[notify]` of the rules file.

use std::time::Duration;

use http::Uri;
use tower_weir::{BoxError, ConfigError, config::Config, internal};

use super::endpoint::Endpoint;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(super) lookup: Option<LookupSettings>,
    pub(super) notify: Option<Endpoint>,
    /// Whether any limit has `notify_at`.
    pub(super) has_thresholds: bool,
}

#[derive(Clone)]
pub(super) struct LookupSettings {
    pub(super) endpoint: Endpoint,
    /// How long an answer is used before the service is asked again.
    pub(super) cache: Duration,
    /// How much longer it is used while the service fails.
    pub(super) max_stale: Duration,
    /// The ids that `upstream_headers` needs.
    pub(super) header_ids: Vec<String>,
}

impl Settings {
    pub(crate) fn read(config: &Config, header_ids: Vec<String>) -> Result<Self, BoxError> {
        let lookup_keys = ["url", "key", "cache", "max_stale", "headers"];
        internal::check_section(
            config,
            "lookup",
            &lookup_keys,
            &[("url", "http://127.0.0.1:3000/internal/plan")],
        )?;
        let example = "http://127.0.0.1:3000/internal/threshold";
        internal::check_section(config, "notify", &["url", "headers"], &[("url", example)])?;

        let cache =
            internal::setting(config, "lookup.cache", time_or_zero)?.unwrap_or(Duration::from_secs(60));
        let max_stale =
            internal::setting(config, "lookup.max_stale", time_or_zero)?.unwrap_or(Duration::from_secs(3600));
        let lookup = Endpoint::read(config, "lookup")?;
        Ok(Self {
            lookup: lookup.map(|endpoint| LookupSettings { endpoint, cache, max_stale, header_ids }),
            notify: Endpoint::read(config, "notify")?,
            has_thresholds: internal::limits(&config.rules()).any(internal::has_thresholds),
        })
    }

    /// Each URL, with its key in the file.
    pub(crate) fn urls(&self) -> impl Iterator<Item = (&'static str, &Uri)> {
        let lookup = self.lookup.as_ref().map(|lookup| ("lookup.url", &lookup.endpoint.url));
        lookup.into_iter().chain(self.notify.as_ref().map(|notify| ("notify.url", &notify.url)))
    }

    pub(crate) fn has_lookup(&self) -> bool {
        self.lookup.is_some()
    }

    pub(crate) fn has_unused_notify(&self) -> bool {
        self.notify.is_some() && !self.has_thresholds
    }
}

fn time_or_zero(text: &str) -> Result<Duration, ConfigError> {
    let is_zero = text.trim().trim_end_matches(char::is_alphabetic).trim_end() == "0";
    if is_zero { Ok(Duration::ZERO) } else { internal::parse_duration(text) }
}
