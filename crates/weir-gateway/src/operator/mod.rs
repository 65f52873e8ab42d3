//! What an operator can ask and change. The commands and the console share it, so that the two always agree.
//!
//! The `catalog` has the limits, and a `target` is one key's counters under one of them.

pub(crate) mod block;
mod catalog;
pub(crate) mod overrides;
pub(crate) mod refusals;
pub(crate) mod reports;
pub(crate) mod reset;
pub(crate) mod target;
pub(crate) mod unblock;

pub(crate) use self::{
    catalog::Catalog,
    target::{Change, Named, Target},
};
