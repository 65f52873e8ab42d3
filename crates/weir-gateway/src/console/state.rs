//! What each request to the console has in its extensions.

use std::{net::SocketAddr, sync::Arc};

use crate::operator::Catalog;

/// The rules as they were when the request came.
#[derive(Clone)]
pub(super) struct Current {
    pub(super) catalog: Arc<Catalog>,
    pub(super) is_read_only: bool,
}

/// Who has sent the request, for the log of changes.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub(super) SocketAddr);
