//! Decisions, without HTTP.
//!
//! The `handle` starts a `decision`, in which each charge is `pending` until a `step` has it decided: by a
//! `lease`, by `recent` denials, in memory, in Redis, or by the failure `policy`. The result is a [`Denied`],
//! or a `receipt` inside an [`Allowed`]. A `lone` charge takes a shorter way to the same result. Whatever
//! happens after that goes through the `outbox`.

mod allowed;
mod builder;
mod decision;
mod denied;
mod engine;
mod handle;
mod health;
mod holdings;
mod lease;
mod lines;
mod lone;
mod names;
mod outbox;
mod overrides;
mod pending;
mod permit;
mod policy;
mod ready;
mod receipt;
mod recent;
mod remote;
mod reservation;
mod settlement;
mod shadow;
mod slot;
mod step;
mod top;
mod usage;
mod waiting;

pub use self::{
    allowed::Allowed,
    builder::LimiterBuilder,
    denied::Denied,
    handle::Limiter,
    health::Health,
    overrides::Override,
    permit::Permit,
    reservation::Reservation,
    top::Top,
    usage::{DecidedBy, Usage},
};
pub(crate) use self::{allowed::Related, decision::Begun, shadow::Shadow, waiting::Patience};
