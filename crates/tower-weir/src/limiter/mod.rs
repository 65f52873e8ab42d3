//! Decisions, without HTTP.
//!
//! The `handle` starts an `attempt`, which makes each charge a `resolved` one. `decide` turns those into an `outcome`, at
//! once or after a `wait`. They work on the `engine`, which holds the memory store, Redis as `remote`, and a part for each
//! feature: `slots`, `lease`, `overrides`, `plans` and `activity`. `maintenance` runs the periodic jobs.

mod account;
mod activity;
mod attempt;
mod builder;
mod decide;
mod engine;
mod extend;
mod flush;
mod forgive;
mod handle;
mod health;
mod lease;
mod lease_stock;
mod maintenance;
mod names;
#[cfg(feature = "toml")]
mod notes;
mod operate;
mod outcome;
mod overrides;
mod pending_usage;
mod plans;
mod queues;
mod remote;
mod report;
mod resolved;
mod seen_ids;
mod slots;
mod tasks;
mod threshold_watch;
mod thresholds;
mod wait;
mod weights;

#[cfg(feature = "toml")]
pub use self::{
    activity::{ACTIVITY_KEPT, Activity, Instance, PUBLISH_INTERVAL, Refusals, Totals},
    pending_usage::USAGE_TARGET,
};
pub(crate) use self::{
    attempt::Attempt,
    decide::Begun,
    engine::Clear,
    outcome::{Related, Shadow, Which},
    resolved::ResolvedCharges,
    wait::MaxWait,
};
pub use self::{
    builder::LimiterBuilder,
    handle::Limiter,
    health::Health,
    outcome::{Allowed, DecidedBy, Denied, Permit, Reservation, Usage},
    overrides::Override,
    pending_usage::{FlushError, PendingUsage},
    report::{Day, Report},
    thresholds::{HookResult, Threshold},
};
#[cfg(feature = "toml")]
pub(crate) use self::{remote::CALLERS_DEADLINE, report::KEPT_MS};
