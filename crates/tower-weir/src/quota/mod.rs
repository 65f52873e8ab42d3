//! How much a key may use.

mod algorithm;
mod bounds;
mod parse;
mod period;
mod rate;

#[cfg(feature = "toml")]
pub(crate) use self::parse::{Rate, Shape};
#[cfg(feature = "toml")]
pub use self::period::duration;
pub use self::{algorithm::Algorithm, rate::Quota};
pub(crate) use self::{
    bounds::{Bounds, MAX_UNITS},
    period::whole_ms,
    rate::MAX_DRAIN_MS,
};
