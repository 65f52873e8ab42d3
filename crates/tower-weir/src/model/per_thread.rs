//! Gives each thread a value of its own, so that threads seldom write to the same memory.
//!
//! A write on one core takes a cache line away from all the others. With a reference count or a lock that every request
//! uses, the cores would spend their time waiting for that line.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// Threads are given the values in turn, as each first asks for one. Two threads that get the same one lose only speed.
const VALUES: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct PerThread<T>([T; VALUES]);

impl<T> PerThread<T> {
    /// This thread's value.
    #[inline]
    pub(crate) fn local(&self) -> &T {
        &self.0[index_of_this_thread()]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

#[inline]
fn index_of_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static INDEX: usize = THREADS.fetch_add(1, Relaxed);
    }
    INDEX.with(|index| index % VALUES)
}

/// Shares a value as an `Arc` does, but with one reference count for each thread. A clone uses the count of its original.
pub(crate) struct LocalArc<T>(Arc<Aligned<T>>);

/// The alignment keeps the counts of two threads out of one cache line.
#[repr(align(128))]
struct Aligned<T>(Arc<T>);

impl<T> LocalArc<T> {
    /// A handle on the `value` for each thread.
    pub(crate) fn for_each_thread(value: T) -> PerThread<Self> {
        let value = Arc::new(value);
        PerThread(std::array::from_fn(|_| Self(Arc::new(Aligned(value.clone())))))
    }
}

impl<T> Clone for LocalArc<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for LocalArc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.0
    }
}
