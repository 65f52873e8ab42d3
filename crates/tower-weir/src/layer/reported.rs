//! The decisions that a handler has made itself, and added to its response.
//!
//! A handler does not know whether a layer encloses it, or in which style. So it writes the default
//! headers, and leaves a note from which a layer can take them back and write one set for all the limits.

use http::{Extensions, HeaderMap, Response};

use super::headers::{self, DRAFT_6, Report};
use crate::{
    limiter::{Allowed, Denied, Usage},
    model::Clock,
    rules::Styles,
};

/// A response that can carry quota headers: `http::Response`, and `tonic::Response` with that feature.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a response that quota headers can be added to",
    note = "give a `&mut http::Response` or a `&mut tonic::Response`; in axum, return the decision in a tuple, as in `(allowed, Json(body))`"
)]
pub trait AnyResponse: sealed::Parts {}

pub(super) mod sealed {
    use http::{Extensions, HeaderMap};

    #[allow(unreachable_pub, reason = "no other crate may implement the trait that needs this one")]
    pub trait Parts {
        fn headers(&mut self) -> &mut HeaderMap;
        fn extensions(&mut self) -> &mut Extensions;
    }
}

impl<B> AnyResponse for Response<B> {}

impl<B> sealed::Parts for Response<B> {
    fn headers(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn extensions(&mut self) -> &mut Extensions {
        self.extensions_mut()
    }
}

impl Allowed {
    /// Adds the quota headers to a `response`. An enclosing [`RateLimitLayer`](crate::RateLimitLayer) makes
    /// one set of them and its own, in its style. In axum, return `(allowed, response)` instead.
    ///
    /// ```
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
    /// # let (limiter, mail) = (Limiter::in_memory(), Limit::new("mail", Quota::per_hour(20)));
    /// let allowed = limiter.check(&mail, &Key::id("alice")).await?;
    /// let mut response = http::Response::new("sent");
    /// allowed.add_to(&mut response);
    /// assert_eq!(response.headers()["ratelimit-remaining"], "19");
    /// # Ok(()) }
    /// ```
    pub fn add_to(&self, response: &mut impl AnyResponse) {
        Reported::add(response, self.usages(), None);
    }
}

impl Denied {
    /// Adds `Retry-After` and the quota headers to a `response` of your own, as
    /// [`Allowed::add_to`] does. The [status](Self::status) is yours to set.
    pub fn add_to(&self, response: &mut impl AnyResponse) {
        headers::retry_after(response.headers(), self);
        Reported::add(response, self.usages(), Some(self));
        response.extensions().insert(self.clone());
    }
}

#[derive(Clone, Default)]
pub(super) struct Reported {
    pub(super) usages: Vec<Usage>,
    /// The response is a bare `Denied`, which the layer renders as it does its own.
    pub(super) is_bare: bool,
    /// The headers that ours have replaced.
    replaced: HeaderMap,
}

impl Reported {
    fn add<'a>(
        response: &mut impl AnyResponse,
        usages: impl Iterator<Item = &'a Usage>,
        denied: Option<&Denied>,
    ) {
        let mut reported = Self::take(response).unwrap_or_default();
        reported.usages.extend(usages.cloned());
        for name in DRAFT_6 {
            for value in response.headers().get_all(&name) {
                reported.replaced.append(&name, value.clone());
            }
        }
        let denied = denied.or(response.extensions().get()).cloned();
        let report =
            Report { usages: reported.usages.iter(), denied: denied.as_ref(), clock: &Clock::default() };
        headers::write(&report, response.headers(), Styles::default());
        response.extensions().insert(reported);
    }

    /// Removes the note from a response, and with it the headers that the handler's decisions wrote.
    pub(super) fn take(response: &mut impl AnyResponse) -> Option<Self> {
        let mut reported: Self = response.extensions().remove()?;
        for name in DRAFT_6 {
            response.headers().remove(name);
        }
        response.headers().extend(std::mem::take(&mut reported.replaced));
        Some(reported)
    }
}
