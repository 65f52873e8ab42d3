//! The service that waits for its turn before each outbound call.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{TryFutureExt, future::BoxFuture};
use http::{
    Method, Request, Response, StatusCode,
    header::{CONTENT_LENGTH, HOST},
    uri::Authority,
};
use tower_service::Service;

use super::body::{Call, ThrottleBody};
use crate::{
    extract::BoxError,
    limiter::{Allowed, Limiter},
    model::{Charge, Key, Limit},
};

/// The service that [`ThrottleLayer`](super::ThrottleLayer) makes. It is always ready.
#[derive(Clone, Debug)]
pub struct Throttle<S, C = AnyCall, T = NoTenants> {
    pub(super) inner: S,
    pub(super) limiter: Limiter,
    pub(super) limit: Limit,
    pub(super) calls: C,
    pub(super) tenants: T,
}

/// Marks a throttle for calls of any type.
#[derive(Clone, Debug)]
pub struct AnyCall {
    pub(super) key: Key,
}

/// Marks a throttle that reads `http::Request` and `http::Response`.
#[derive(Clone, Debug)]
pub struct HttpCall {
    /// Without one, the host is the key.
    pub(super) key: Option<Key>,
    pub(super) longest_block: Duration,
}

impl<S, C, T> Throttle<S, C, T> {
    /// The service that this one wraps.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The service that this one wraps, to change it.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Unwraps the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S: Clone, C, T> Throttle<S, C, T> {
    fn send<R>(
        &self,
        key: Key,
        request: R,
    ) -> impl Future<Output = Result<(S::Response, Allowed), BoxError>> + use<S, C, T, R>
    where
        S: Service<R, Error: Into<BoxError>>,
        T: Tenants<R>,
    {
        let mut inner = self.inner.clone();
        let limiter = self.limiter.clone();
        let charge = self.tenants.apply(Charge::new(&self.limit, &key), &request);
        async move {
            let slots = limiter.until_all_ready([charge]).await?;
            poll_fn(|cx| inner.poll_ready(cx).map_err(Into::into)).await?;
            Ok((inner.call(request).await.map_err(Into::into)?, slots))
        }
    }
}

impl<S, R, T> Service<R> for Throttle<S, AnyCall, T>
where
    T: Tenants<R> + 'static,
    S: Service<R, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    R: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ThrottleFuture<S::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        ThrottleFuture(Box::pin(self.send(self.calls.key.clone(), request).map_ok(|(response, _)| response)))
    }
}

impl<S, T, ReqBody, ResBody> Service<Request<ReqBody>> for Throttle<S, HttpCall, T>
where
    T: Tenants<Request<ReqBody>> + 'static,
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    ReqBody: Send + 'static,
    ResBody: Send + 'static,
{
    type Response = Response<ThrottleBody<ResBody>>;
    type Error = BoxError;
    type Future = ThrottleFuture<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let key = self.calls.key.clone().unwrap_or_else(|| host_key(&request));
        let limiter = self.limiter.clone();
        let limit = self.limit.clone();
        let longest_block = self.calls.longest_block;
        let is_head = request.method() == Method::HEAD;
        let response = self.send(key.clone(), request);
        ThrottleFuture(Box::pin(async move {
            let (response, slots) = response.await?;
            let call = Call { limiter, limit, key, longest_block, _slots: slots };
            if let Some(block) = call.obey(response.status(), response.headers()) {
                block.await;
            }
            // Nobody reads a body that is known to be empty.
            let is_whole = is_head || has_no_body(&response);
            Ok(response.map(|body| ThrottleBody::new(body, (!is_whole).then_some(call))))
        }))
    }
}

fn has_no_body<B>(response: &Response<B>) -> bool {
    matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        || response.headers().get(CONTENT_LENGTH).is_some_and(|length| length == "0")
}

fn host_key<B>(request: &Request<B>) -> Key {
    let from_header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    let Some(authority) = request.uri().authority().cloned().or_else(from_header) else {
        return Key::global();
    };
    let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
    match authority.port_u16() {
        None | Some(80 | 443) => Key::id(host),
        Some(port) => Key::id(format_args!("{host}:{port}")),
    }
}

/// The future of a [`Throttle`].
pub struct ThrottleFuture<T>(BoxFuture<'static, Result<T, BoxError>>);

impl<T> Future for ThrottleFuture<T> {
    type Output = Result<T, BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for ThrottleFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottleFuture").finish_non_exhaustive()
    }
}

/// Whether a [`Throttle`](super::Throttle) has tenants, for calls of type `R`.
pub trait Tenants<R> {
    #[doc(hidden)]
    fn apply(&self, charge: Charge, call: &R) -> Charge;
}

/// Marks a throttle that has none.
#[derive(Clone, Debug)]
pub struct NoTenants;

/// Marks a throttle that is [fair](super::ThrottleLayer::fair_by) to its tenants.
#[derive(Clone)]
pub struct FairBy<F>(pub(super) F);

impl<R> Tenants<R> for NoTenants {
    fn apply(&self, charge: Charge, _: &R) -> Charge {
        charge
    }
}

impl<R, F: Fn(&R) -> (Key, u32)> Tenants<R> for FairBy<F> {
    fn apply(&self, charge: Charge, call: &R) -> Charge {
        let (tenant, weight) = self.0(call);
        charge.fair_to(&tenant, weight)
    }
}

impl<F> fmt::Debug for FairBy<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairBy").finish_non_exhaustive()
    }
}
