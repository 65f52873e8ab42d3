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

type Verdict = Result<Allowed, Refusal>;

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
        // The request is boxed to keep this future small, as routers move it several times.
        Deciding { verdict: BoxFuture<'static, Verdict>, delayed: bool, waiting: Box<(S, Request<B>)> },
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
        verdict: Eventually<Verdict>,
        responder: Responder,
    ) -> Self {
        let state = match verdict {
            Eventually::Now(Err(refusal)) => State::Refused { refusal },
            Eventually::Now(Ok(allowed)) => State::Deciding {
                verdict: delay(allowed),
                delayed: true,
                waiting: Box::new((inner, request)),
            },
            Eventually::Later(verdict) => {
                State::Deciding { verdict, delayed: false, waiting: Box::new((inner, request)) }
            }
        };
        Self { state, responder }
    }
}

fn delay(allowed: Allowed) -> BoxFuture<'static, Verdict> {
    Box::pin(async move {
        tokio::time::sleep(allowed.delay()).await;
        Ok(allowed)
    })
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
                Projected::Deciding { verdict, delayed, .. } => match ready!(verdict.as_mut().poll(cx)) {
                    Ok(allowed) if !*delayed && !allowed.delay().is_zero() => {
                        (*verdict, *delayed) = (delay(allowed), true)
                    }
                    Ok(allowed) => {
                        if let Taken::Deciding { waiting, .. } =
                            this.state.as_mut().project_replace(State::Done)
                        {
                            let (mut inner, request) = *waiting;
                            this.state.set(State::call(&mut inner, request, allowed));
                        }
                    }
                    Err(refusal) => this.state.set(State::Refused { refusal }),
                },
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
