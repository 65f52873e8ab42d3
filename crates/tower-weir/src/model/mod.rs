//! The words that every other part uses. Nothing here does I/O, or knows HTTP or a store.

pub(crate) mod charge;
mod clock;
mod diagnostic;
mod error;
mod holding;
pub(crate) mod identity;
mod interner;
pub(crate) mod key;
pub(crate) mod limit;
mod once;
mod padding;
mod per_thread;
mod policy;
pub(crate) mod quota;
pub(crate) mod random;
pub(crate) mod words;

#[cfg(feature = "toml")]
pub(crate) use self::quota::{Rate, Shape};
pub use self::{
    charge::Charge,
    clock::{Clock, ManualClock},
    diagnostic::{Diagnostic, Level},
    error::{ChangeError, ConfigError, StoreError, StoreErrorKind},
    key::Key,
    limit::Limit,
    policy::FailurePolicy,
    quota::{Algorithm, Quota},
};
pub(crate) use self::{
    charge::{Charges, LookupState, Made},
    clock::{LATEST_MS, Now, since_epoch, to_time},
    diagnostic::Place,
    error::quote,
    holding::{SlotHolding, Statement},
    identity::CounterId,
    interner::Interner,
    key::{Prefixes, embedded_ipv4},
    limit::Scope,
    once::{ONCE_KEPT_MS, OnceId},
    padding::Padding,
    per_thread::{LocalArc, PerThread},
    quota::{Bounds, DAY_MS, Kind, MAX_DRAIN_MS, MAX_UNITS, Window},
    words::Word,
};
