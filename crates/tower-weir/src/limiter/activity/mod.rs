//! Who is being refused, across all instances.
//!
//! Each instance keeps a `tally` of its decisions, with a table of the `heavy_keys`. Every few seconds the `publisher` adds a
//! `summary` of that to the `rings` of time buckets in Redis. The `reader` puts those together for `weir top` and the console.

mod heavy_keys;
mod publisher;
#[cfg(feature = "toml")]
mod reader;
mod rings;
mod summary;
mod tally;

pub(super) use self::publisher::Publisher;
#[cfg(feature = "toml")]
pub use self::{
    publisher::PUBLISH_INTERVAL,
    reader::{Activity, Instance, Refusals},
    rings::ACTIVITY_KEPT,
    summary::Totals,
};
