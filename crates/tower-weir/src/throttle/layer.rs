use std::time::Duration;

use tower_layer::Layer;

use super::service::{AnyCall, HttpCall, Throttle};
use crate::{
    limiter::Limiter,
    model::{Key, Limit},
};

/// Holds each call of a tower client back until its limit has room, as [`Limiter::until_ready`] does.
///
/// It never makes up a response or touches a header. Its error is a [`BoxError`](crate::BoxError): the client's own,
/// or a [`Denied`](crate::Denied) if the call can never fit or the limit fails closed. The client must be `Clone`,
/// and is made ready only when a call's turn has come. A call holds any slots until its response starts.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{Limit, Limiter, Quota, ThrottleLayer};
/// # let limiter = Limiter::in_memory();
/// let crawl = Limit::new("crawl", Quota::per_second(2));
/// let layer = ThrottleLayer::per_host(limiter, crawl).obey_retry_after(Duration::from_secs(600));
/// ```
#[derive(Clone, Debug)]
pub struct ThrottleLayer<C = AnyCall> {
    limiter: Limiter,
    limit: Limit,
    calls: C,
}

impl ThrottleLayer {
    /// For calls of any type, which all draw on `key`'s budget.
    pub fn new(limiter: Limiter, limit: Limit, key: Key) -> Self {
        Self { limiter, limit, calls: AnyCall { key } }
    }

    /// For HTTP calls, with a budget for each host. Its key is `Key::id` of the host in lower case, and of the port
    /// after a colon unless that is 80 or 443.
    pub fn per_host(limiter: Limiter, limit: Limit) -> ThrottleLayer<HttpCall> {
        ThrottleLayer { limiter, limit, calls: HttpCall { key: None, longest_block: Duration::ZERO } }
    }

    /// Turns the [`Retry-After`](super::retry_after) of a 429 or a 503 into a [block](Limiter::block) of at most
    /// `longest`, which every instance obeys. The response is returned as it is.
    pub fn obey_retry_after(self, longest: Duration) -> ThrottleLayer<HttpCall> {
        let Self { limiter, limit, calls: AnyCall { key } } = self;
        ThrottleLayer { limiter, limit, calls: HttpCall { key: Some(key), longest_block: Duration::ZERO } }
            .obey_retry_after(longest)
    }
}

impl ThrottleLayer<HttpCall> {
    /// Turns the [`Retry-After`](super::retry_after) of a 429 or a 503 into a [block](Limiter::block) of at most
    /// `longest` on that host, which every instance obeys. The response is returned as it is.
    #[must_use]
    pub fn obey_retry_after(mut self, longest: Duration) -> Self {
        self.calls.longest_block = longest.min(Duration::from_secs(366 * 86_400));
        if let Err(error) = self.limit.check_can_block() {
            tracing::warn!("Retry-After cannot be obeyed: {error}");
        }
        self
    }
}

impl<S, C: Clone> Layer<S> for ThrottleLayer<C> {
    type Service = Throttle<S, C>;

    fn layer(&self, inner: S) -> Throttle<S, C> {
        Throttle {
            inner,
            limiter: self.limiter.clone(),
            limit: self.limit.clone(),
            calls: self.calls.clone(),
        }
    }
}
