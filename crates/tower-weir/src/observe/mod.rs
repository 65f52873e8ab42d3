//! What the person on call sees: metrics, and the problems that the log and `health` show.

mod log_interval;
pub(crate) mod metrics;
mod problems;

#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
pub use self::log_interval::LogInterval;
pub use self::problems::Problem;
pub(crate) use self::{
    metrics::Outcome,
    problems::{Problems, Reason},
};
