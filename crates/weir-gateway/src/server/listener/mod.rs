//! How every front door takes connections: `accept` hands each to a worker, and `connection` serves it.

mod accept;
mod connection;
mod linger;

pub(crate) use self::accept::Listener;
