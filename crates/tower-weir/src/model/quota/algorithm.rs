use std::{fmt, str::FromStr};

use crate::model::{error::ConfigError, words::Word};

/// How a [`Quota`](crate::Quota) is counted. Parses from names such as `"token-bucket"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Never more than the limit in any one period, in under 1 KiB per key. Above a limit of 64,
    /// units come back up to a 64th of the period late.
    #[default]
    SlidingWindow,
    /// Never more than the limit in any one period, to the millisecond. For limits up to 10,000.
    SlidingLog,
    /// This window's count plus a fading share of the last one's. Can admit almost twice the
    /// limit in one period.
    SlidingCounter,
    /// One count per window, aligned to the Unix epoch. Can admit twice the limit across an edge.
    FixedWindow,
    /// A burst at once, then a steady refill.
    TokenBucket,
    /// Admits as the token bucket does, and delays requests so that they leave evenly spaced.
    LeakyBucket,
    /// Counts the requests in flight, and no period. [`Quota::concurrent`](crate::Quota::concurrent) makes one.
    Concurrent,
}

impl Algorithm {
    /// How the names of keys write the algorithm. This is part of the state format.
    pub(super) fn tag(self) -> &'static str {
        match self {
            Self::SlidingWindow => "sw",
            Self::SlidingLog => "sl",
            Self::SlidingCounter => "sc",
            Self::FixedWindow => "fw",
            Self::TokenBucket => "tb",
            Self::LeakyBucket => "lb",
            Self::Concurrent => "cc",
        }
    }

    pub(crate) fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }
}

impl Word for Algorithm {
    const SETTING: &str = "algorithm";
    const WORDS: &[(&str, Self)] = &[
        ("sliding-window", Self::SlidingWindow),
        ("sliding-log", Self::SlidingLog),
        ("sliding-counter", Self::SlidingCounter),
        ("fixed-window", Self::FixedWindow),
        ("token-bucket", Self::TokenBucket),
        ("leaky-bucket", Self::LeakyBucket),
        ("concurrent", Self::Concurrent),
    ];
}

impl FromStr for Algorithm {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::read(text)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.word())
    }
}
