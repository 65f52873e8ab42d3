//! What the person on call sees: metrics, and the problems that the log and `health` show.

pub(crate) mod metrics;
mod problems;

pub use self::problems::Problem;
pub(crate) use self::{
    metrics::{Decisions, LogInterval, Outcome},
    problems::{Problems, Reason},
};
