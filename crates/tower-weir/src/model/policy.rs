use std::str::FromStr;

use super::{error::ConfigError, words::Word};

/// What a limit does with a request when Redis cannot decide it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailurePolicy {
    /// Admit it. If Redis is answering and only this instance is overloaded, act as `Local`.
    Open,
    /// Refuse it as unavailable. This wins over the policies of the request's other limits.
    Closed,
    /// Count it in this instance, from what Redis last said of the key: its block, its denial, and its usage of a
    /// billing period or a fixed window of an hour or more. Such usage, and any new block, reach Redis afterwards.
    #[default]
    Local,
}

impl Word for FailurePolicy {
    const SETTING: &str = "failure policy";
    const WORDS: &[(&str, Self)] = &[("open", Self::Open), ("closed", Self::Closed), ("local", Self::Local)];
}

impl FromStr for FailurePolicy {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::read(text)
    }
}
