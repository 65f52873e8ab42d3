//! What is set for single keys while the service runs: quotas, and an operator's `block`.
//!
//! They are `stored` in Redis. Each instance polls for changes, and decides by a `snapshot` of its own, which costs
//! a request no call and outlasts an outage. What Redis has `lost`, the instances put back.

mod clock;
mod live;
mod lost;
mod snapshot;
mod stored;

pub use self::snapshot::Override;
pub(super) use self::{
    live::Overrides,
    snapshot::{Entry, NamedBlock},
};
