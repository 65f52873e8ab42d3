//! Random numbers that differ between processes.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

/// An id that no other instance has. It comes from the operating system's randomness, because `fastrand` is seeded by the
/// time, and instances that start together could get the same numbers.
pub(crate) fn unique_id() -> u64 {
    #[cfg(feature = "_simulation")]
    if crate::simulation::seed().is_some() {
        return fastrand::u64(..);
    }
    RandomState::new().hash_one(0)
}

/// The secret key of this process's hashes.
pub(super) fn hash_key() -> [u64; 2] {
    static KEY: LazyLock<[u64; 2]> = LazyLock::new(|| [unique_id(), unique_id()]);
    #[cfg(feature = "_simulation")]
    if let Some(seed) = crate::simulation::seed() {
        return [seed, seed];
    }
    *KEY
}
