//! The application's own responses in place of the layer's.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, MaybeDone};
use http::{Response, request::Parts};

use super::rejection::Rejection;
use crate::{extract::collect, limiter::Denied};

/// The body of a response that the layer makes. A hook's may still have to be read.
pub(super) type OwnBody = MaybeDone<BoxFuture<'static, Bytes>>;

type OnDenied = dyn Fn(&Denied) -> Response<Bytes> + Send + Sync;
type OnRejected = dyn Fn(&Rejection, &Parts) -> Response<BoxFuture<'static, Bytes>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Hooks {
    pub(super) on_denied: Option<Arc<OnDenied>>,
    pub(super) on_rejected: Option<Arc<OnRejected>>,
}

impl Hooks {
    pub(super) fn render(&self, rejection: &Rejection, request: Option<&Parts>) -> Option<Response<OwnBody>> {
        if let Some((hook, denied)) = self.on_denied.as_ref().zip(rejection.denied()) {
            return Some(hook(denied).map(MaybeDone::Done));
        }
        let (hook, request) = self.on_rejected.as_ref().zip(request)?;
        Some(hook(rejection, request).map(MaybeDone::Future))
    }
}

/// What [`on_rejected`](crate::RateLimitLayer::on_rejected) may return: an `http::Response` with a body such
/// as `String`, or with the `axum` feature, anything that a handler can.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the response to a rejected request",
    note = "return an `http::Response<String>`, or with the `axum` feature anything that is `IntoResponse`",
    note = "the hook is not async, and its result must not borrow from its arguments"
)]
pub trait HookResponse: sealed::Sealed {
    #[doc(hidden)]
    fn into_collecting(self) -> Response<BoxFuture<'static, Bytes>>;
}

mod sealed {
    #[allow(unreachable_pub, reason = "no other crate may implement the trait that needs this one")]
    pub trait Sealed {}
}

#[cfg(feature = "axum")]
impl<T: axum::response::IntoResponse> sealed::Sealed for T {}

#[cfg(feature = "axum")]
#[diagnostic::do_not_recommend]
impl<T: axum::response::IntoResponse> HookResponse for T {
    fn into_collecting(self) -> Response<BoxFuture<'static, Bytes>> {
        self.into_response().map(|body| Box::pin(collect(body)) as _)
    }
}

#[cfg(not(feature = "axum"))]
impl<B> sealed::Sealed for Response<B> {}

// These are the bounds under which axum takes a response, so that its feature only adds to this.
#[cfg(not(feature = "axum"))]
#[diagnostic::do_not_recommend]
impl<B> HookResponse for Response<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<crate::BoxError>> + Send + 'static,
{
    fn into_collecting(self) -> Response<BoxFuture<'static, Bytes>> {
        self.map(|body| Box::pin(collect(body)) as _)
    }
}
