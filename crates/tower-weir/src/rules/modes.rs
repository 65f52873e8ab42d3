//! The small settings of a rule.

use std::{str::FromStr, sync::Arc};

use http::StatusCode;

use crate::model::{ConfigError, Limit, Word};

/// What a [`Rule`](crate::Rule) does with a request that has no key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MissingKey {
    /// Count it by the client's address.
    #[default]
    Ip,
    /// Leave the rule out.
    Skip,
    /// Answer 400.
    Reject,
}

impl Word for MissingKey {
    const SETTING: &str = "missing_key";
    const WORDS: &[(&str, Self)] = &[("ip", Self::Ip), ("skip", Self::Skip), ("reject", Self::Reject)];
}

impl FromStr for MissingKey {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::read(text)
    }
}

/// Whether a [`Rule`](crate::Rule) is in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Deny what is over the limit.
    #[default]
    Enforce,
    /// Count, log and measure, on the side. The request is never denied, delayed or told.
    Shadow,
    /// Do nothing.
    Off,
}

impl Word for Mode {
    const SETTING: &str = "mode";
    const WORDS: &[(&str, Self)] =
        &[("enforce", Self::Enforce), ("shadow", Self::Shadow), ("off", Self::Off)];
}

impl FromStr for Mode {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::read(text)
    }
}

/// A limit, and the statuses that it counts. A request with any other is refunded.
pub(crate) struct Counting {
    pub(crate) limit: Limit,
    pub(super) statuses: Arc<[StatusCode]>,
}

impl Counting {
    pub(crate) fn counts(&self, status: StatusCode) -> bool {
        self.statuses.contains(&status)
    }
}
