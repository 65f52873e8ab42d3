//! Finds the primaries of a Cluster or of Sentinel, and follows them when they change.

#[cfg(feature = "cluster")]
mod cluster;
mod discovery;
#[cfg(feature = "cluster")]
mod hash_slots;
#[cfg(feature = "sentinel")]
mod sentinel;

#[cfg(feature = "cluster")]
pub(super) use self::cluster::Cluster;
#[cfg(feature = "sentinel")]
pub(super) use self::sentinel::Sentinel;
