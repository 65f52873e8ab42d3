//! The inner service, as a request takes it along.

pub(super) struct Inner<S> {
    pub(super) service: S,
    pub(super) is_ready: bool,
}

impl<S: Clone> Inner<S> {
    /// Takes a service that was polled, along with whatever it has reserved, and leaves a fresh clone.
    pub(super) fn take(polled: &mut S) -> Self {
        let fresh = polled.clone();
        Self { service: std::mem::replace(polled, fresh), is_ready: true }
    }

    /// Gives up what the service has reserved, so that a request that waits holds no permit meanwhile.
    pub(super) fn release(self) -> Self {
        Self { service: self.service.clone(), is_ready: false }
    }
}
