use std::sync::Arc;

use super::lease::Lease;
use crate::model::Limit;

/// Where a charge was paid, and so where its settlement goes.
#[derive(Clone)]
pub(crate) enum Account {
    Memory,
    Redis,
    Lease(Arc<Lease>),
    /// A long window that the local policy has decided. Redis gets the units afterwards.
    InBacklog,
    /// Like `InBacklog`, but the units are never sent to Redis. Either Redis may have them already, or the backlog had
    /// no room.
    Unsent,
    /// An outbound call that was counted in memory, under this instance's part of the rate.
    Paced(Limit),
}
