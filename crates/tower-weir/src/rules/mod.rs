//! Which limits apply to a request.

mod builder;
mod exempt;
mod explain;
mod path;
mod route;
mod rule;
mod select;
mod set;
mod style;

use std::sync::Arc;

use http::{Method, request::Parts};

#[cfg(feature = "toml")]
pub(crate) use self::{builder::Mistake, path::Pattern};
pub use self::{
    builder::RulesBuilder,
    route::Route,
    rule::{MissingKey, Mode, Rule},
    style::HeaderStyle,
};
pub(crate) use self::{rule::Fault, select::Refunds, style::Styles};
use crate::{
    error::ConfigError,
    eventually::Eventually,
    extract::ClientIp,
    key::Key,
    limit::Limit,
    limiter::{Limiter, Related},
};

/// A checked set of [`Rule`]s, with their routes and exemptions. Cheap to clone.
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
pub struct Rules(Arc<set::Set>);

impl Rules {
    /// Starts an empty set.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }

    /// How these rules find the client's address.
    pub fn client_ip(&self) -> &ClientIp {
        &self.0.client_ip
    }

    /// Says, a line for each rule, whether it applies to such a request and why. The text is for
    /// people and may change. Closures are not consulted.
    pub fn explain(&self, method: &Method, path: &str) -> String {
        explain::explain(&self.0, method, path)
    }

    /// The limit and key to [`peek`](Limiter::peek) at or [`reset`](Limiter::reset), for the rule
    /// named `rule` and a key as a person would type it: an address or an API key, with one value for
    /// each part of a tuple.
    ///
    /// An address gives two, if it could be either the key or the client that sent none. A
    /// [`quota_fn`](Rule::quota_fn) is not consulted; apply a plan with [`Limit::with_quota`].
    ///
    /// # Errors
    ///
    /// If there is no such rule, or the values do not fit its key. They never fit a closure's.
    pub fn counters(&self, rule: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
        explain::counters(&self.0, rule, values)
    }

    pub(crate) fn select(
        &self,
        request: &Parts,
        limiter: &Limiter,
    ) -> (Eventually<Result<(crate::charge::Charges, Related), Fault>>, Refunds) {
        select::select(&self.0, request, limiter)
    }

    pub(crate) fn styles(&self) -> Styles {
        self.0.styles
    }
}
