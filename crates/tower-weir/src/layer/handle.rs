use std::{fmt, sync::Arc};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Response;
use tower_layer::Layer;

use super::{
    respond::OnDenied,
    service::{RateLimit, Shared},
};
use crate::{
    limiter::{Denied, Limiter},
    rules::Rules,
};

/// Limits the requests to any HTTP service.
///
/// A denial is a 429 with `Retry-After` and a problem document, or for gRPC the status
/// RESOURCE_EXHAUSTED. A request that is let through carries an [`Allowed`](crate::Allowed) in its
/// extensions, and its response gets the [quota headers](crate::HeaderStyle).
///
/// Clones share one set of rules, and budgets live in the [`Limiter`], so the layer can be cloned per
/// route, connection or request.
///
/// ```
/// # use axum::{Router, routing::get};
/// # use tower_weir::{Limiter, Quota, RateLimitLayer, Rule};
/// let layer = RateLimitLayer::new(Limiter::in_memory(), Rule::new("api", Quota::per_minute(100)));
/// let app: Router = Router::new().route("/", get(|| async { "hello" })).layer(layer);
/// ```
#[derive(Clone)]
pub struct RateLimitLayer {
    shared: Arc<Shared>,
}

impl RateLimitLayer {
    /// A layer that applies a [`Rule`](crate::Rule) or [`Rules`].
    pub fn new(limiter: Limiter, rules: impl Into<Rules>) -> Self {
        let rules: Rules = rules.into();
        rules.announce();
        let rules = Arc::new(ArcSwap::from_pointee(rules));
        Self { shared: Arc::new(Shared { limiter, rules, on_denied: None }) }
    }

    /// Replaces the response to a denial, also one that a handler returns. `Retry-After` and the quota
    /// headers are added to it. gRPC requests keep their status.
    ///
    /// ```
    /// # use http::{Response, StatusCode};
    /// # use tower_weir::{Limiter, Quota, RateLimitLayer, Rule};
    /// # let layer = RateLimitLayer::new(Limiter::in_memory(), Rule::new("api", Quota::per_minute(100)));
    /// let layer = layer.on_denied(|denied| {
    ///     let mut response = Response::new("Slow down.");
    ///     *response.status_mut() = denied.status();
    ///     response
    /// });
    /// ```
    #[must_use]
    pub fn on_denied<B: Into<Bytes>>(
        self,
        respond: impl Fn(&Denied) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let on_denied: OnDenied = Arc::new(move |denied| respond(denied).map(Into::into));
        let Shared { limiter, rules, .. } = &*self.shared;
        Self {
            shared: Arc::new(Shared {
                limiter: limiter.clone(),
                rules: rules.clone(),
                on_denied: Some(on_denied),
            }),
        }
    }

    /// Swaps the rules of this layer, its clones and their services, while they serve. Requests in
    /// flight finish under the old rules, and limits that keep their name, algorithm and period keep
    /// their counts.
    pub fn set_rules(&self, rules: impl Into<Rules>) {
        let rules: Rules = rules.into();
        rules.announce();
        self.shared.rules.store(Arc::new(rules));
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, shared: self.shared.clone() }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer").field("limiter", &self.shared.limiter).finish_non_exhaustive()
    }
}
