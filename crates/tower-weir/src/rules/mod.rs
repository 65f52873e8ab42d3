//! Which limits apply to a request, and what it must pay under each. Nothing here calls the limiter.
//!
//! The `walk` finds the rules of the `set` that see a request. `select` has `resolve` turn each into a charge, and
//! leaves out those that are replaced.

mod api;
mod builder;
mod check;
mod condition;
mod coverage;
mod exempt;
mod explain;
mod fair;
mod glob;
mod key_watch;
mod method;
mod modes;
mod path;
mod presentation;
mod resolve;
mod review;
mod route;
mod rule;
mod select;
mod set;
mod statuses;
mod style;
#[cfg(feature = "toml")]
mod typed;
mod walk;

pub(crate) use self::{
    api::Outline,
    presentation::Presentation,
    resolve::KeyError,
    select::{Selected, Selection},
    set::Occasion,
    statuses::Counting,
    style::Styles,
};
pub use self::{
    api::Rules,
    builder::RulesBuilder,
    modes::{MissingKey, Mode},
    route::Route,
    rule::Rule,
    style::HeaderStyle,
};
#[cfg(feature = "toml")]
pub(crate) use self::{check::Mistake, condition::Condition, glob::Glob, path::Pattern};
