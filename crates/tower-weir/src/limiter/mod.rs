//! Decisions, without HTTP.
//!
//! The `handle` has `decide` turn a request's charges into an `outcome`, at once or after a `wait`. Both work on the
//! `engine`, which holds the stores and a part for each feature: `slots`, `lease`, `overrides` and `settle`.

mod builder;
mod decide;
mod engine;
mod handle;
mod health;
mod lease;
mod names;
mod operate;
mod outcome;
mod overrides;
mod queues;
mod recent;
mod remote;
mod settle;
mod slots;
mod top;
mod wait;

pub use self::{
    builder::LimiterBuilder,
    handle::Limiter,
    health::Health,
    outcome::{Allowed, DecidedBy, Denied, Permit, Reservation, Usage},
    overrides::Override,
    top::Top,
};
pub(crate) use self::{
    decide::Begun,
    outcome::{Related, Shadow},
    wait::MaxWait,
};
