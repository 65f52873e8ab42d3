//! The commands that do one thing and exit. Each gives what to print.

pub(crate) mod block;
mod catalog;
pub(crate) mod check;
pub(crate) mod explain;
pub(crate) mod inspect;
mod note;
pub(crate) mod overrides;
mod progress;
pub(crate) mod recover;
pub(crate) mod replay;
pub(crate) mod reset;
mod target;
pub(crate) mod top;
pub(crate) mod unblock;
pub(crate) mod usage;
