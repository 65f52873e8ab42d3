use std::sync::Arc;

use http::{Method, request::Parts};

use super::{
    advice::{self, Advice},
    explain,
    resolve::KeyError,
    rule::Mode,
    select::{self, Occasion, Selected, Selection},
    set::RuleSet,
    style::Styles,
};
use crate::{charge::Charge, error::ConfigError, extract::ClientIp, key::Key, limit::Limit, observe};

/// A checked set of [`Rule`](crate::Rule)s, with their routes and exemptions. Cheap to clone.
///
/// Every rule that matches a request applies, and they are charged all or none.
///
/// ```
/// # use http::Method;
/// # use tower_weir::{Quota, Route, Rule, Rules};
/// let rules = Rules::builder()
///     .rule(Rule::new("default", Quota::per_minute(100)))
///     .route("/search", Rule::new("search", Quota::per_second(2)))
///     .route(
///         Route::paths(["/files/{*path}"]).methods([Method::GET]).replaces(["default"]),
///         Rule::new("files", Quota::per_minute(1000)),
///     )
///     .exempt_paths(["/healthz"])
///     .build()?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rules(pub(super) Arc<RuleSet>);

impl Rules {
    /// How these rules find the client's address.
    pub fn client_ip(&self) -> &ClientIp {
        &self.0.client_ip
    }

    /// Says, a line for each rule, whether it applies to such a request and why. The text is for
    /// people and may change. Closures are not consulted.
    pub fn explain(&self, method: &Method, path: &str) -> String {
        explain::explain(&self.0, method, path)
    }

    /// The limit and key to [`peek`](crate::Limiter::peek) at or [`reset`](crate::Limiter::reset), for the rule
    /// named `rule` and a key as a person would type it: an address or an API key, with one value for
    /// each part of a tuple.
    ///
    /// An address gives two, if it could be either the key or the client that sent none. A
    /// [`quota_fn`](crate::Rule::quota_fn) is not consulted; apply a plan with [`Limit::with_quota`].
    ///
    /// # Errors
    ///
    /// If there is no such rule, or the values do not fit its key. They never fit a key that your own
    /// code makes; for that, use [`RateLimitLayer::peek`](crate::RateLimitLayer::peek).
    pub fn counters(&self, rule: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
        self.0.counters(rule, values)
    }

    pub(crate) fn advice(&self) -> Vec<Advice> {
        advice::review(&self.0)
    }

    /// Logs the warnings about the rules, and starts their metrics at zero. Only the first call does anything.
    pub(crate) fn announce(&self) {
        /// Each limit has eight series, and few of those in a huge file ever see a request.
        const MOST_LIMITS_AT_ZERO: usize = 1000;
        self.0.announced.get_or_init(|| {
            for advice in self.advice().iter().filter(|advice| advice.is_warning) {
                tracing::warn!("{}", advice.text);
            }
            let rules = self.0.rules.iter().map(|routed| &routed.rule);
            for rule in rules.filter(|rule| rule.mode != Mode::Off).take(MOST_LIMITS_AT_ZERO) {
                rule.limit.decisions().start_at_zero(rule.mode == Mode::Shadow);
                if rule.key.can_be_missing() {
                    observe::key_fallbacks(rule.limit.name(), 0);
                }
            }
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.rules.is_empty()
    }

    pub(crate) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.0.rules.iter().map(|routed| &routed.rule.limit)
    }

    /// Warns of each limit whose counts will not carry over from the `old` rules.
    pub(crate) fn warn_of_fresh_starts(&self, old: &Self) {
        for warning in advice::fresh_starts(&old.0, &self.0) {
            tracing::warn!("{warning}");
        }
    }

    /// Whether only [`select`](Self::select) can tell what a request must pay.
    pub(crate) fn wait(&self) -> bool {
        self.0.waits
    }

    /// Whether a request may have to wait for its turn.
    pub(crate) fn queue(&self) -> bool {
        self.0.queues
    }

    /// What the request must pay, under rules that do not [wait](Self::wait).
    #[inline]
    pub(crate) fn select_now(&self, request: &Parts) -> Result<Selected, KeyError> {
        select::select_now(&self.0, request)
    }

    /// What the request must pay. Extractors leave their values in it.
    pub(crate) async fn select(
        &self,
        request: &mut Parts,
        occasion: Occasion,
    ) -> Result<Selection, KeyError> {
        select::select(&self.0, request, occasion).await
    }

    /// What the request would pay under the rule of this `name`, whether or not that applies to it.
    pub(crate) fn charge_under(
        &self,
        name: &str,
        mut request: Parts,
    ) -> Result<impl Future<Output = Result<Option<Charge>, KeyError>>, ConfigError> {
        let index = self.0.index_of(name)?;
        Ok(async move { select::charge_under(&self.0, index, &mut request).await })
    }

    pub(crate) fn styles(&self) -> Styles {
        self.0.styles
    }
}
