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
    Backlog,
    /// The same, but Redis may have the units already, so it does not get them again.
    InDoubt,
    /// A long window whose quota could not be looked up. It is counted in memory, and Redis gets the units too.
    MemoryAndBacklog,
    /// A call that goes out, counted in memory under this instance's part of the rate.
    Paced(Limit),
}
