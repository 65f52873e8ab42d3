//! Which limits apply to a request, and what it must pay under each. Nothing here calls the limiter.
//!
//! The `set` finds the rules whose `route` matches. `select` leaves out those that are exempt or replaced,
//! and has `resolve` turn each of the rest into a charge.

mod advice;
mod api;
mod builder;
mod condition;
mod coverage;
mod exempt;
mod explain;
mod key_watch;
mod method;
mod path;
mod presentation;
mod resolve;
mod route;
mod rule;
mod select;
mod set;
mod statuses;
mod style;

#[cfg(feature = "toml")]
pub(crate) use self::{
    advice::{Advice, Subject},
    builder::LinkError,
    path::Pattern,
};
pub(crate) use self::{
    api::Outline,
    presentation::Presentation,
    resolve::KeyError,
    select::{Occasion, Selected, Selection},
    statuses::Counting,
    style::Styles,
};
pub use self::{
    api::Rules,
    builder::RulesBuilder,
    route::Route,
    rule::{MissingKey, Mode, Rule},
    style::HeaderStyle,
};
