//! Which limits apply to a request, and what it must pay under each. Nothing here calls the limiter.
//!
//! The `walk` finds the rules of the `set` that see a request. `select` has `resolve` turn each into a charge, and
//! leaves out those that are replaced.

mod api;
mod builder;
mod check;
mod condition;
#[cfg_attr(
    not(feature = "toml"),
    allow(dead_code, unreachable_pub, reason = "only the rules file has these")
)]
pub(crate) mod costs;
mod coverage;
mod exempt;
mod explain;
mod key_watch;
mod method;
mod modes;
mod path;
#[cfg(feature = "toml")]
pub(crate) mod plan_reader;
#[cfg_attr(
    not(feature = "toml"),
    allow(dead_code, unreachable_pub, reason = "only the rules file has these")
)]
pub(crate) mod plan_source;
mod resolve;
mod review;
mod route;
mod rule;
mod select;
mod set;
mod style;
#[cfg(feature = "toml")]
mod typed;

pub(crate) use self::{
    api::Outline,
    modes::Counting,
    resolve::KeyError,
    select::{Selected, Selection},
    set::Occasion,
    style::{Presentation, Styles},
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
pub(crate) use self::{
    check::Mistake,
    condition::{Condition, Glob},
    costs::{CostSource, PathCosts, Prices},
    path::Pattern,
    style::{DenialResponse, content_type},
};
