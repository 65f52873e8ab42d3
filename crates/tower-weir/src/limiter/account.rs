use std::sync::Arc;

use super::{lease_stock::Lease, remote::UnconfirmedCharge};
use crate::model::Limit;

/// Where a charge was paid, and so where its settlement goes.
#[derive(Clone)]
pub(crate) enum Account {
    Memory,
    Redis,
    Lease(Arc<Lease>),
    /// A long window that the local policy has decided. Redis gets the units afterwards.
    InBacklog,
    /// Like `InBacklog`, but the request's call may have run. Redis gets the units only if it did not.
    Unconfirmed(Arc<UnconfirmedCharge>),
    /// Like `InBacklog`, but the units are never sent to Redis. Either Redis may have them already, or the backlog had
    /// no room.
    Unsent,
    /// Any other quota that the local policy has decided, and counted in memory.
    Local(Arc<LocalCount>),
}

pub(crate) struct LocalCount {
    /// The limit in memory, which has this instance's part of what is left of the quota.
    pub(crate) limit: Limit,
    /// Set if Redis gets the units afterwards.
    pub(crate) catch_up: Option<CatchUp>,
}

pub(crate) struct CatchUp {
    /// The limit in Redis.
    pub(crate) limit: Limit,
    /// By the wall clock.
    pub(crate) admitted_at: u64,
    /// Whether that limit's quota is only a guess, as the lookup of the key's plan has failed.
    pub(crate) awaits_plan: bool,
}
