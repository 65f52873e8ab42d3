//! Usage that has not reached Redis, as `flush_for` lists it and as the log has it.

use std::{error::Error, fmt, time::SystemTime};

use crate::model::{Key, Limit, Made, OnceId, key, to_time};

/// The target of the log lines that have usage in them. `weir recover` reads only these.
#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
pub const USAGE_TARGET: &str = "tower_weir::usage";
/// An error's text names no more entries than this.
const LISTED: usize = 10;

/// One sum of usage that has not reached Redis.
#[derive(Clone, Debug)]
pub struct PendingUsage {
    pub(super) id: OnceId,
    pub(super) limit: Limit,
    pub(super) key: Key,
    pub(super) units: i64,
    pub(super) made: Made,
    pub(super) is_in_doubt: bool,
}

impl PendingUsage {
    /// The limit, with the quota that was applied.
    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    /// The key.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The units. A refund has negative units.
    pub fn units(&self) -> i64 {
        self.units
    }

    /// When the first of the units was used.
    pub fn time(&self) -> SystemTime {
        to_time(self.made.first)
    }

    /// Whether the units were sent and got no answer, so that Redis may have them after all.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// The line has no spans and no text that a client chose freely, so that it can be read back safely.
    pub(super) fn log(&self, cause: &'static str, now: u64) {
        tracing::error!(
            target: USAGE_TARGET,
            parent: None,
            id = %self.id,
            limit = %key::escape(self.limit.name()),
            quota = self.limit.quota().to_string(),
            key = %self.key,
            units = self.units,
            time = %humantime::format_rfc3339_millis(self.time()),
            in_doubt = self.is_in_doubt,
            logged_at = %humantime::format_rfc3339_millis(to_time(now)),
            cause,
            "usage has not reached Redis"
        );
    }
}

/// What [`flush_for`](crate::Limiter::flush_for) could not bring to Redis in time. The limiter goes on trying.
#[derive(Clone, Debug)]
pub struct FlushError {
    pub(super) pending: usize,
    pub(super) usage: Vec<PendingUsage>,
}

impl FlushError {
    /// The usage that is left, under billing periods and other quotas of an hour or more.
    pub fn usage(&self) -> &[PendingUsage] {
        &self.usage
    }

    /// How many things are left in all, as [`Health::owed`](crate::Health::owed) counts them.
    pub fn pending(&self) -> usize {
        self.pending
    }
}

impl fmt::Display for FlushError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis has not had all pending work; {} left", self.pending)?;
        for PendingUsage { limit, key, units, is_in_doubt, .. } in self.usage.iter().take(LISTED) {
            let doubt = if *is_in_doubt { " (in doubt)" } else { "" };
            write!(f, ", {units} units of {key} under {:?}{doubt}", limit.name())?;
        }
        match self.usage.len().saturating_sub(LISTED) {
            0 => Ok(()),
            more => write!(f, ", and {more} more sums of usage"),
        }
    }
}

impl Error for FlushError {}
