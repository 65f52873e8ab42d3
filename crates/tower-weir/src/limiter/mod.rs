//! Decisions, without HTTP.
//!
//! The `handle` starts an `attempt`, which `decide` turns into an `outcome`, at once or after a `wait`. They work on the
//! `engine`, which holds the stores and a part for each feature: `slots`, `lease`, `overrides`, `settlement` and `outage`.

mod account;
mod attempt;
mod builder;
mod decide;
mod engine;
mod extend;
mod handle;
mod health;
mod lease;
mod names;
mod operate;
mod outage;
mod outbox;
mod outcome;
mod overrides;
mod queues;
mod recent;
mod remote;
mod settlement;
mod slots;
mod wait;

pub(crate) use self::{
    attempt::Attempt,
    decide::Begun,
    engine::Clear,
    outcome::{Related, Shadow},
    wait::MaxWait,
};
pub use self::{
    builder::LimiterBuilder,
    handle::Limiter,
    health::Health,
    outcome::{Allowed, DecidedBy, Denied, Permit, Reservation, Usage},
    overrides::Override,
};
