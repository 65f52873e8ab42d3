use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::limiter::Allowed;

/// Takes an admitted request off the invoice if it ends before it has reached the service.
#[derive(Debug)]
pub struct RefundIfUnsent {
    allowed: Allowed,
    is_sent: AtomicBool,
}

impl RefundIfUnsent {
    /// For a request that has not been sent yet.
    pub fn new(allowed: Allowed) -> Self {
        Self { allowed, is_sent: AtomicBool::new(false) }
    }

    /// The request's admission.
    pub fn allowed(&self) -> &Allowed {
        &self.allowed
    }

    /// Says whether the service may have received the request.
    pub fn set_sent(&self, is_sent: bool) {
        self.is_sent.store(is_sent, Relaxed);
    }

    /// Whether the service may have received the request.
    pub fn is_sent(&self) -> bool {
        self.is_sent.load(Relaxed)
    }
}

impl Drop for RefundIfUnsent {
    fn drop(&mut self) {
        if !self.is_sent() {
            self.allowed.refund_unserved();
        }
    }
}
