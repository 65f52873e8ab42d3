use std::sync::Arc;

use super::lease::Lease;

/// Where a charge was paid, and so where its settlement goes.
#[derive(Clone)]
pub(crate) enum Account {
    Memory,
    Redis,
    Lease(Arc<Lease>),
}
