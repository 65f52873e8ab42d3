use std::{fmt, sync::Arc};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Response, request::Parts};
use tower_layer::Layer;

use super::{
    hooks::{HookResponse, Hooks},
    rejection::Rejection,
    service::RateLimit,
    shared::Shared,
};
use crate::{
    limiter::{Clear, Denied, Limiter, Usage},
    rules::{KeyError, Occasion, Rules},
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
    ///
    /// A lone rule is checked as the [builder](crate::RulesBuilder::build) would. If it has a mistake, that is logged, and
    /// every request gets 500 with the cause.
    pub fn new(
        limiter: Limiter,
        rules: impl Into<Rules>, // Give `Rule::new(..)`, `Rule::from(limit)`, or `Rules::builder()...build()?`.
    ) -> Self {
        let rules = Arc::new(ArcSwap::from_pointee(adopt(&limiter, rules.into())));
        let shared = Shared { padding: Default::default(), limiter, rules, hooks: None, patience: None };
        Self { shared: Arc::new(shared) }
    }

    /// Replaces every response that the layer makes, and that to a bare [`Denied`] from a handler.
    /// `Retry-After` and the quota headers are added to it. gRPC requests keep their status.
    ///
    /// The body is read whole before it is sent. With this hook, each request's head is copied once.
    ///
    /// ```
    /// # use tower_weir::{Limiter, Quota, RateLimitLayer, Rule};
    /// # let layer = RateLimitLayer::new(Limiter::in_memory(), Rule::new("api", Quota::per_minute(100)));
    /// let layer = layer.on_rejected(|rejection, request| {
    ///     let mut response = http::Response::new(format!("{}: {rejection}", request.uri.path()));
    ///     *response.status_mut() = rejection.status();
    ///     response
    /// });
    /// ```
    #[must_use]
    pub fn on_rejected<R: HookResponse>(
        self,
        respond: impl Fn(&Rejection, &Parts) -> R + Send + Sync + 'static,
    ) -> Self {
        self.with_hooks(|hooks| {
            hooks.on_rejected =
                Some(Arc::new(move |rejection, request| respond(rejection, request).into_collecting()));
        })
    }

    /// Replaces the response to a denial, also one that a handler returns. `Retry-After` and the quota
    /// headers are added to it. gRPC requests keep their status. For denials, this wins over
    /// [`on_rejected`](Self::on_rejected).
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
    pub fn on_denied<
        B: Into<Bytes>, // To return an axum response, use `on_rejected`.
    >(
        self,
        respond: impl Fn(&Denied) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.with_hooks(|hooks| {
            hooks.on_denied = Some(Arc::new(move |denied| respond(denied).map(Into::into)))
        })
    }

    /// How the client stands under each enforced limit that this request would meet, for a `/usage` route.
    /// It charges nothing.
    ///
    /// Routes are matched against the method and URI in `request`, so change those to ask about another.
    ///
    /// ```
    /// # use axum::{extract::State, http::request::Parts};
    /// # use tower_weir::{RateLimitLayer, Rejection};
    /// async fn usage(State(layer): State<RateLimitLayer>, request: Parts) -> Result<String, Rejection> {
    ///     let usages = layer.peek(&request).await?;
    ///     Ok(usages.iter().map(|usage| format!("{}: {}\n", usage.limit().name(), usage.remaining())).collect())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the store or a lookup fails, whatever the failure policy, or the layer would reject the request for
    /// its key. If an extractor rejects it, the error is that extractor's response.
    pub async fn peek(&self, request: &Parts) -> Result<Vec<Usage>, Rejection> {
        let rules = self.sound_rules()?;
        let policy = self.shared.limiter.default_policy();
        let selection = rules.select(&mut request.clone(), Occasion::Question, policy).await?;
        if let Some(refusal) = selection.refusal {
            return Err(KeyError::Refused(refusal).into());
        }
        let attempt = self.shared.limiter.attempt(selection.charges);
        let usages = try_join_all(attempt.charges.iter().map(|charge| attempt.peek(charge)));
        usages.await.map_err(Rejection::unavailable)
    }

    /// Forgets what this request's key has used under the rule named `limit`, and lifts its block. That is the
    /// very counter that the request draws on, its plan included, whether or not the rule's route matches.
    ///
    /// # Errors
    ///
    /// As for [`peek`](Self::peek), and if there is no such rule.
    pub async fn reset(&self, request: &Parts, limit: &str) -> Result<(), Rejection> {
        let rules = self.sound_rules()?;
        let charges = rules.charge_under(limit, request.clone()).map_err(|error| {
            tracing::warn!("cannot reset: {error}");
            Rejection::misuse(error)
        })?;
        for charge in charges.await? {
            self.shared.limiter.clear(charge, Clear::Usage).await.map_err(Rejection::unavailable)?;
        }
        Ok(())
    }

    /// Swaps the rules of this layer, its clones and their services, while they serve. Requests in
    /// flight finish under the old rules, those that wait get the new quotas, and limits that keep their name, algorithm and period keep
    /// their counts. What a key used under a quota of its own does not become debt when that is removed or lowered.
    ///
    /// The old rules stay, and an error is logged, if a lone rule has a mistake in it. The same happens if a billing period would get
    /// another kind of key, as that would refill every customer's quota.
    pub fn set_rules(&self, rules: impl Into<Rules>) {
        let rules = adopt(&self.shared.limiter, rules.into());
        if rules.mistake().is_some() {
            return;
        }
        if let Err(error) = self.check_new_rules(&rules) {
            return tracing::error!(%error, "the old rules stay");
        }
        let old = self.shared.rules.swap(Arc::new(rules.clone()));
        rules.warn_of_fresh_starts(&old);
        for charge in rules.lowered_overrides(&old) {
            self.shared.limiter.forgive_debt(charge);
        }
    }

    pub(crate) fn check_new_rules(&self, rules: &Rules) -> Result<(), crate::ConfigError> {
        rules.check_can_replace(&self.shared.rules.load())
    }

    /// The same layer for a proxy that only asks. Every status counts, and no request is held for longer than `patience`.
    #[cfg(feature = "toml")]
    pub(crate) fn for_questions(&self, patience: std::time::Duration) -> Self {
        Self { shared: Arc::new(Shared { patience: Some(patience), ..Shared::clone(&self.shared) }) }
    }

    fn sound_rules(&self) -> Result<Arc<Rules>, Rejection> {
        let rules = self.shared.rules.load_full();
        rules.mistake().cloned().map_or(Ok(rules), |mistake| Err(Rejection::misuse(mistake)))
    }

    fn with_hooks(mut self, change: impl FnOnce(&mut Hooks)) -> Self {
        change(Arc::make_mut(Arc::make_mut(&mut self.shared).hooks.get_or_insert_default()));
        self
    }
}

fn adopt(limiter: &Limiter, rules: Rules) -> Rules {
    rules.announce();
    limiter.names().add(rules.limits());
    rules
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
