//! How much a key may use.

mod algorithm;
mod billing;
#[cfg(feature = "calendar")]
mod calendar;
mod cycle;
mod extras;
mod kind;
mod parse;
mod period;
mod rate;

#[cfg(all(feature = "toml", not(feature = "calendar")))]
pub(crate) use self::billing::NEEDS_CALENDAR;
#[cfg(feature = "toml")]
pub(crate) use self::parse::{Rate, Shape};
#[cfg(feature = "toml")]
pub use self::period::duration;
pub use self::{algorithm::Algorithm, rate::Quota};
pub(crate) use self::{
    cycle::Window,
    kind::Kind,
    period::{DAY_MS, whole_ms},
    rate::{Bounds, MAX_DRAIN_MS, MAX_UNITS},
};
