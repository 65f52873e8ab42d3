use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use arc_swap::ArcSwap;
use http::{Request, Response};
use tower_service::Service;

use super::{
    body::ResponseBody,
    future::ResponseFuture,
    rejection::Protocol,
    respond::{OnDenied, Refusal, Responder},
};
use crate::{
    eventually::Eventually,
    limiter::{Allowed, Limiter},
    rules::Rules,
};

/// Aligned away from its reference count, which every request on every core changes.
#[repr(align(64))]
pub(super) struct Shared {
    pub(super) limiter: Limiter,
    pub(super) rules: Arc<ArcSwap<Rules>>,
    pub(super) on_denied: Option<OnDenied>,
}

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) shared: Arc<Shared>,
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
        let (parts, body) = request.into_parts();
        let (rules, limiter) = (self.shared.rules.load(), &self.shared.limiter);
        let (tally, refunds) = rules.select(&parts, limiter);
        let responder = Responder {
            on_denied: self.shared.on_denied.clone(),
            clock: limiter.clock().clone(),
            styles: rules.styles(),
            protocol: Protocol::of(&parts),
            refunds,
        };
        let verdict = match tally {
            Eventually::Now(tally) => decide(limiter, tally),
            later => {
                let limiter = limiter.clone();
                later.and_then(move |tally| decide(&limiter, tally))
            }
        };

        let request = Request::from_parts(parts, body);
        match verdict {
            Eventually::Now(Ok(allowed)) if allowed.delay().is_zero() => {
                ResponseFuture::admitted(&mut self.inner, request, allowed, responder)
            }
            verdict => {
                // The service that was polled goes with the request, and on a denial is dropped with
                // whatever it has reserved.
                let fresh = self.inner.clone();
                ResponseFuture::deciding(
                    std::mem::replace(&mut self.inner, fresh),
                    request,
                    verdict,
                    responder,
                )
            }
        }
    }
}

fn decide(
    limiter: &Limiter,
    tally: Result<(crate::charge::Charges, crate::limiter::Related), crate::rules::Fault>,
) -> Eventually<Result<Allowed, Refusal>> {
    match tally {
        Ok((charges, related)) => {
            let decision = limiter.begin(charges);
            let allowed = |receipt| Allowed::new(receipt, related);
            if decision.needs_redis() {
                return Eventually::later(async { Ok(allowed(decision.finish().await?)) });
            }
            Eventually::Now(decision.conclude().map(allowed).map_err(Refusal::from))
        }
        Err(fault) => Eventually::Now(Err(Refusal::Fault(fault))),
    }
}

impl<S: fmt::Debug> fmt::Debug for RateLimit<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("inner", &self.inner).finish_non_exhaustive()
    }
}
