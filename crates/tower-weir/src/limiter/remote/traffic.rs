//! Whether this instance has traffic, which decides how often it polls Redis.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use tokio::{sync::Notify, time::timeout};

#[derive(Default)]
pub(crate) struct Traffic {
    has_written: AtomicBool,
    has_new_writes: AtomicBool,
    has_new_requests: AtomicBool,
    /// It is set when polls slow down, and cleared once the overrides have been read after the next request.
    is_asleep: AtomicBool,
    /// Is notified when a poll may be due sooner than was planned.
    pub(crate) changed: Notify,
    woken: Notify,
}

impl Traffic {
    /// Whether the limiter has done more than read. A command that only reads must leave no marker behind.
    pub(crate) fn has_written(&self) -> bool {
        self.has_written.load(SeqCst)
    }

    /// The limiter is about to do more than read.
    #[inline]
    pub(crate) fn start_writing(&self) {
        if !self.has_written() {
            self.has_written.store(true, SeqCst);
        }
    }

    /// Redis has confirmed a write, so its marker must be raised.
    #[inline]
    pub(crate) fn note_write(&self) {
        // Every request comes here, so the flag is only written if it changes.
        if !self.has_new_writes() {
            self.has_new_writes.store(true, SeqCst);
            self.changed.notify_one();
        }
    }

    #[inline]
    pub(crate) fn note_request(&self) {
        if !self.has_new_requests.load(SeqCst) {
            self.has_new_requests.store(true, SeqCst);
            if self.is_asleep() {
                self.changed.notify_one();
            }
        }
    }

    pub(crate) fn has_new_writes(&self) -> bool {
        self.has_new_writes.load(SeqCst)
    }

    /// Whether there has been a write since this was last called.
    pub(crate) fn take_new_writes(&self) -> bool {
        self.has_new_writes.swap(false, SeqCst)
    }

    /// Whether there has been a request since this was last called.
    pub(crate) fn take_new_requests(&self) -> bool {
        self.has_new_requests.swap(false, SeqCst)
    }

    /// Whether the known overrides can be several seconds old.
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(SeqCst)
    }

    pub(crate) fn fall_asleep(&self) {
        self.is_asleep.store(true, SeqCst);
    }

    pub(crate) fn finish_waking(&self) {
        self.is_asleep.store(false, SeqCst);
        self.woken.notify_waiters();
    }

    /// Waits until the overrides have been read, or for `max_wait`.
    pub(crate) async fn wake(&self, max_wait: Duration) {
        let woken = self.woken.notified();
        self.note_request();
        if self.is_asleep() {
            let _ = timeout(max_wait, woken).await;
        }
    }
}
