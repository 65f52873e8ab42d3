//! The commands that do one thing and exit. Each gives what to print.

pub(crate) mod change;
pub(crate) mod check;
pub(crate) mod explain;
pub(crate) mod inspect;
mod note;
mod plural;
mod progress;
pub(crate) mod recover;
mod refused;
pub(crate) mod replay;
pub(crate) mod top;
pub(crate) mod usage;
