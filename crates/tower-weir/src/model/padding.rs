//! Keeps data that threads only read away from a reference count that they all write.

/// The first field of a `#[repr(C)]` type that lives in an `Arc`, and that every request clones and reads.
///
/// The `Arc` has its count right before that field. Each clone on one core takes the count's cache line away from the
/// others, so any data in that line would be slow to read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Padding(#[allow(dead_code, reason = "it only takes room")] [u64; 6]);
