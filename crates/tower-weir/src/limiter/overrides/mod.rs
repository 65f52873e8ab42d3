//! Quotas for single keys that are set while the service runs.
//!
//! They are `stored` in Redis. Each instance polls for changes, and decides by a `snapshot` of its own, which costs
//! a request no call and outlasts an outage.

mod live;
mod snapshot;
mod stored;

pub(super) use self::live::Overrides;
pub use self::snapshot::Override;
