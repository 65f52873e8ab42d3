use std::time::Duration;

use tower_layer::Layer;

use super::service::{AnyCall, FairBy, HttpCall, NoTenants, Throttle};
use crate::{
    limiter::Limiter,
    model::{Key, Limit},
};

/// Holds each call of a tower client back until its limit has room, as [`Limiter::until_ready`] does.
///
/// It never makes up a response or touches a header. Its error is a [`BoxError`](crate::BoxError): the client's own,
/// or a [`Denied`](crate::Denied) if the call can never fit or the limit fails closed. The client must be `Clone`,
/// and is made ready only when a call's turn has come. An HTTP call holds any slots until its response's body ends.
/// Of any other, nothing is known past its response.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{Limit, Limiter, Quota, ThrottleLayer};
/// # let limiter = Limiter::in_memory();
/// let crawl = Limit::new("crawl", Quota::per_second(2));
/// let layer = ThrottleLayer::per_host(limiter, crawl).obey_retry_after(Duration::from_secs(600));
/// ```
#[derive(Clone, Debug)]
pub struct ThrottleLayer<C = AnyCall, T = NoTenants> {
    limiter: Limiter,
    limit: Limit,
    calls: C,
    tenants: T,
}

impl ThrottleLayer {
    /// For calls of any type, which all draw on `key`'s budget.
    pub fn new(limiter: Limiter, limit: Limit, key: Key) -> Self {
        Self { limiter, limit, calls: AnyCall { key }, tenants: NoTenants }
    }

    /// For HTTP calls, with a budget for each host. Its key is `Key::id` of the host in lower case, and of the port
    /// after a colon unless that is 80 or 443.
    pub fn per_host(limiter: Limiter, limit: Limit) -> ThrottleLayer<HttpCall> {
        ThrottleLayer {
            limiter,
            limit,
            calls: HttpCall { key: None, longest_block: Duration::ZERO },
            tenants: NoTenants,
        }
    }

    /// The same for calls that are an `http::Request`. Each then holds its slots until its response's body ends.
    pub fn for_http(self) -> ThrottleLayer<HttpCall> {
        let Self { limiter, limit, calls: AnyCall { key }, tenants } = self;
        ThrottleLayer {
            limiter,
            limit,
            calls: HttpCall { key: Some(key), longest_block: Duration::ZERO },
            tenants,
        }
    }

    /// [`for_http`](Self::for_http), and then its `obey_retry_after`.
    pub fn obey_retry_after(self, longest: Duration) -> ThrottleLayer<HttpCall> {
        self.for_http().obey_retry_after(longest)
    }
}

impl ThrottleLayer<HttpCall> {
    /// Turns [a pause that a response asks for](super::retry_after) into a [block](Limiter::block) of at most `longest`,
    /// which every instance obeys. `Retry-After` counts with a 403, 429 or 503. The response is returned as it is.
    ///
    /// Every call has to see that block, so it asks the store even if the limit is leased or unlimited.
    #[must_use]
    pub fn obey_retry_after(mut self, longest: Duration) -> Self {
        self.calls.longest_block = longest.min(Duration::from_secs(366 * 86_400));
        self.limit = self.limit.able_to_block();
        self
    }
}

impl<C> ThrottleLayer<C> {
    /// Shares each budget among tenants, as [`Charge::fair_to`](crate::Charge::fair_to) does. `tenant` gives each call's, and its
    /// weight. Call this last.
    pub fn fair_by<R, F: Fn(&R) -> (Key, u32)>(self, tenant: F) -> ThrottleLayer<C, FairBy<F>> {
        let Self { limiter, limit, calls, .. } = self;
        ThrottleLayer { limiter, limit: limit.into_pool(), calls, tenants: FairBy(tenant) }
    }
}

impl<S, C: Clone, T: Clone> Layer<S> for ThrottleLayer<C, T> {
    type Service = Throttle<S, C, T>;

    fn layer(&self, inner: S) -> Throttle<S, C, T> {
        Throttle {
            inner,
            limiter: self.limiter.clone(),
            limit: self.limit.clone(),
            calls: self.calls.clone(),
            tenants: self.tenants.clone(),
        }
    }
}
