use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    body::ResponseBody,
    respond::{Refusal, Responder},
};
use crate::{eventually::Eventually, limiter::Allowed};

pin_project! {
    /// The future of a [`RateLimit`](crate::RateLimit) service.
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S, B, S::Future>,
        responder: Responder,
    }
}

pin_project! {
    #[project = Projected]
    #[project_replace = Taken]
    enum State<S, B, F> {
        Deciding { verdict: BoxFuture<'static, Result<Allowed, Refusal>>, inner: S, request: Request<B> },
        Calling { #[pin] response: F, allowed: Allowed },
        Refused { refusal: Refusal },
        Done,
    }
}

impl<S: Service<Request<B>>, B> State<S, B, S::Future> {
    fn call(inner: &mut S, mut request: Request<B>, allowed: Allowed) -> Self {
        request.extensions_mut().insert(allowed.clone());
        Self::Calling { response: inner.call(request), allowed }
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn admitted(
        inner: &mut S,
        request: Request<B>,
        allowed: Allowed,
        responder: Responder,
    ) -> Self {
        Self { state: State::call(inner, request, allowed), responder }
    }

    pub(super) fn deciding(
        inner: S,
        request: Request<B>,
        verdict: Eventually<Result<Allowed, Refusal>>,
        responder: Responder,
    ) -> Self {
        let state = match verdict {
            Eventually::Now(Err(refusal)) => State::Refused { refusal },
            verdict => State::Deciding { verdict: Box::pin(delayed(verdict)), inner, request },
        };
        Self { state, responder }
    }
}

async fn delayed(verdict: Eventually<Result<Allowed, Refusal>>) -> Result<Allowed, Refusal> {
    let allowed = verdict.get().await?;
    if !allowed.delay().is_zero() {
        tokio::time::sleep(allowed.delay()).await;
    }
    Ok(allowed)
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            match this.state.as_mut().project() {
                Projected::Deciding { verdict, .. } => {
                    let verdict = ready!(verdict.as_mut().poll(cx));
                    if let Taken::Deciding { mut inner, request, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        this.state.set(match verdict {
                            Ok(allowed) => State::call(&mut inner, request, allowed),
                            Err(refusal) => State::Refused { refusal },
                        });
                    }
                }
                Projected::Calling { response, allowed } => {
                    return response.poll(cx).map_ok(|response| this.responder.finish(response, allowed));
                }
                Projected::Refused { refusal } => return Poll::Ready(Ok(this.responder.refuse(refusal))),
                // Only if the inner service panicked and the future is polled again.
                Projected::Done => return Poll::Pending,
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
