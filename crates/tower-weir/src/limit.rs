//! A named quota, and what happens around it.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use crate::{
    error::ConfigError,
    key,
    observe::{Decisions, Outcome},
    quota::{self, Algorithm, Quota},
    words,
};

/// What a limit does with a request when Redis cannot decide it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailurePolicy {
    /// Admit it. If Redis is answering and only this instance is overloaded, act as `Local`.
    #[default]
    Open,
    /// Refuse it as unavailable. This wins over the policies of the request's other limits.
    Closed,
    /// Count it in memory, against the quota divided by the
    /// [number of instances](crate::LimiterBuilder::instances).
    Local,
}

impl FromStr for FailurePolicy {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let names = [("open", Self::Open), ("closed", Self::Closed), ("local", Self::Local)];
        words::choose("failure policy", text, &names)
    }
}

/// Where a limit is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Shared,
    Leased,
    Instance,
}

/// A named [`Quota`], with its failure policy and block time. Cheap to clone.
///
/// The name selects the counter: limits with equal names, algorithms and periods share each key's
/// budget, in every instance. A changed limit or burst keeps the usage.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{FailurePolicy, Limit};
/// let logins = Limit::new("login", "5/15min".parse()?)
///     .on_failure(FailurePolicy::Closed)
///     .block_for(Duration::from_secs(900))?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Limit {
    settings: Arc<Settings>,
    quota: Quota,
}

/// Aligned away from its reference count, which every request on every core changes.
#[derive(Clone)]
#[repr(align(64))]
struct Settings {
    name: String,
    stored_name: String,
    on_failure: Option<FailurePolicy>,
    block_ms: u64,
    scope: Scope,
    decisions: Decisions,
}

impl Limit {
    /// A limit that is shared between instances and follows the limiter's failure policy.
    pub fn new(name: impl AsRef<str>, quota: Quota) -> Self {
        let name = name.as_ref();
        let mut stored_name = key::escape(name).to_string();
        if stored_name.len() > 64 {
            stored_name = format!("#{}", key::digest(name.as_bytes()));
        }
        let settings = Settings {
            name: name.into(),
            stored_name,
            on_failure: None,
            block_ms: 0,
            scope: Scope::Shared,
            decisions: Decisions::default(),
        };
        Self { settings: Arc::new(settings), quota }
    }

    /// The same limit with another quota, such as that of one customer's plan.
    #[must_use]
    pub fn with_quota(&self, quota: Quota) -> Self {
        Self { settings: self.settings.clone(), quota }
    }

    /// Overrides the limiter's failure policy.
    #[must_use]
    pub fn on_failure(mut self, policy: FailurePolicy) -> Self {
        Arc::make_mut(&mut self.settings).on_failure = Some(policy);
        self
    }

    /// Once this limit denies a request that could have fitted, denies the key for `time`, on every
    /// instance. Denials never extend a block and refunds never lift it;
    /// [`reset`](crate::Limiter::reset) does.
    ///
    /// # Errors
    ///
    /// If `time` is not from 1 ms to 366 days, or the limit is [leased](Self::leased).
    pub fn block_for(mut self, time: Duration) -> Result<Self, ConfigError> {
        Arc::make_mut(&mut self.settings).block_ms = quota::whole_ms("block", time)?;
        self.checked()
    }

    /// Counts in this instance's memory, before Redis is asked about the request's other limits.
    /// This replaces [`leased`](Self::leased).
    #[must_use]
    pub fn per_instance(mut self) -> Self {
        Arc::make_mut(&mut self.settings).scope = Scope::Instance;
        self
    }

    /// Lets a busy key pay Redis for a block of units in advance and spend it locally, so that its
    /// requests do not wait for Redis.
    ///
    /// No more is admitted than Redis granted, but an admission can come up to a second after its
    /// charge (a tenth of the period, if that is less).
    ///
    /// # Errors
    ///
    /// For a leaky bucket, and with [`block_for`](Self::block_for) or
    /// [`per_instance`](Self::per_instance).
    pub fn leased(mut self) -> Result<Self, ConfigError> {
        if self.scope() == Scope::Instance {
            return Err(no_lease("a per-instance limit", "it never asks Redis"));
        }
        Arc::make_mut(&mut self.settings).scope = Scope::Leased;
        self.checked()
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// The quota.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// Whether the limit is [counted in each instance](Self::per_instance).
    pub fn is_per_instance(&self) -> bool {
        self.scope() == Scope::Instance
    }

    /// One limit that stands for two on the same counter.
    pub(crate) fn stricter(&self, other: &Self) -> Self {
        let (mut kept, other) = if other.quota.burst() < self.quota.burst() {
            (other.clone(), self)
        } else {
            (self.clone(), other)
        };
        if other.failure_policy() == Some(FailurePolicy::Closed) {
            kept = kept.on_failure(FailurePolicy::Closed);
        }
        if other.block_ms() > kept.block_ms() {
            let settings = Arc::make_mut(&mut kept.settings);
            (settings.block_ms, settings.scope) = (other.block_ms(), other.scope());
        }
        kept
    }

    fn checked(self) -> Result<Self, ConfigError> {
        match self.scope() {
            Scope::Leased if self.quota.algorithm() == Algorithm::LeakyBucket => {
                Err(no_lease("leaky-bucket", "spacing requests evenly needs Redis to see each one"))
            }
            Scope::Leased if self.block_ms() > 0 => {
                Err(no_lease("block_for", "instances that hold a lease would admit a blocked key"))
            }
            _ => Ok(self),
        }
    }

    pub(crate) fn observe(&self, shadow: bool, outcome: Outcome) {
        self.settings.decisions.count(self.name(), shadow, outcome);
    }

    /// The name as it stands in Redis keys.
    pub(crate) fn stored_name(&self) -> &str {
        &self.settings.stored_name
    }

    pub(crate) fn failure_policy(&self) -> Option<FailurePolicy> {
        self.settings.on_failure
    }

    pub(crate) fn block_ms(&self) -> u64 {
        self.settings.block_ms
    }

    pub(crate) fn scope(&self) -> Scope {
        self.settings.scope
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("name", &self.name())
            .field("quota", &self.quota)
            .field("on_failure", &self.failure_policy())
            .field("block_ms", &self.block_ms())
            .field("scope", &self.scope())
            .finish()
    }
}

fn no_lease(other: &str, reason: &str) -> ConfigError {
    ConfigError::new(format!("a lease cannot go with {other}, because {reason}; remove one of the two"))
}
