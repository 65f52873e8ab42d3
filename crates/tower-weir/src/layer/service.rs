use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    admit::{Progress, admit, look_up_and_admit},
    body::ResponseBody,
    future::{Inner, ResponseFuture, State},
    grpc::Protocol,
    respond::{Presented, Responder},
    shared::Shared,
};
use crate::rules::Rules;

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) shared: Arc<Shared>,
}

impl<S> RateLimit<S> {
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

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for RateLimit<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        #[cfg_attr(not(feature = "axum"), allow(unused_mut))]
        let (mut head, body) = request.into_parts();
        let rules = self.shared.rules.load();
        let limiter = &self.shared.limiter;
        // `ClientAddress` reads this. Without it, that takes the peer's address, as we then do too.
        #[cfg(feature = "axum")]
        if rules.client_ip().trusts_any() {
            head.extensions.insert(rules.client_ip().clone());
        }
        let mut responder = Responder {
            hooks: self.shared.hooks.clone(),
            clock: limiter.clock().clone(),
            styles: rules.styles(),
            protocol: Protocol::of(&head),
            presented: rules.presentation().map(|presentation| Presented::new(presentation, &head)),
            request: None,
        };
        let take = |polled: &mut S| {
            if rules.has_max_wait() { Inner::take(polled).release() } else { Inner::take(polled) }
        };
        if rules.has_async_steps() || self.shared.limiter.is_asleep() && !rules.is_empty() {
            let verdict = Box::pin(look_up_and_admit(self.shared.clone(), Rules::clone(&rules), head));
            let state = State::LookingUp { verdict, inner: take(&mut self.inner), body };
            return ResponseFuture::new(state, responder);
        }
        let state = match admit(&self.shared, &rules, &head) {
            Progress::Decided(Ok(pass)) if pass.allowed.delay().is_zero() => {
                responder.remember(&head);
                State::calling(&mut self.inner, Request::from_parts(head, body), pass)
            }
            Progress::Decided(verdict) => {
                State::decided(Inner::take(&mut self.inner), (head, body), verdict, &mut responder)
            }
            Progress::Waiting(decision, rest) => {
                State::Deciding { decision, rest, inner: take(&mut self.inner), head, body }
            }
        };
        ResponseFuture::new(state, responder)
    }
}

impl<S: fmt::Debug> fmt::Debug for RateLimit<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("inner", &self.inner).finish_non_exhaustive()
    }
}
