//! How every frontend takes connections: `accept` hands each to a worker, and `connection` serves it on its `socket`.

mod accept;
mod connection;
mod socket;

pub(crate) use self::accept::Listener;
