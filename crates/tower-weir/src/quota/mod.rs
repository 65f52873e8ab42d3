//! How much a key may use.

mod algorithm;
mod parse;
mod period;
mod rate;

#[cfg(feature = "toml")]
pub use self::period::duration;
pub use self::{algorithm::Algorithm, rate::Quota};
pub(crate) use self::{period::whole_ms, rate::MAX_DRAIN_MS};
