use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};
use tower_service::Service;

use super::{admit::Verdict, body::ResponseBody, respond::Responder};
use crate::limiter::Allowed;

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
    pub(super) enum State<S, B, F> {
        // `inner` is ready. The future's bounds do not say that it can be cloned, so it brings the function.
        Deciding { verdict: BoxFuture<'static, (Parts, Verdict)>, inner: S, clone_inner: fn(&S) -> S, body: B },
        // A leaky bucket holds the request back. `inner` is not ready, so it holds no permit meanwhile.
        Delayed { delay: Option<Pin<Box<Sleep>>>, inner: S, request: Box<Request<B>>, allowed: Allowed },
        Calling { #[pin] response: F, allowed: Allowed },
        Rejected { response: Response<Bytes> },
        Done,
    }
}

impl<S: Service<Request<B>>, B> State<S, B, S::Future> {
    pub(super) fn decided(
        mut inner: S,
        clone_inner: fn(&S) -> S,
        request: Request<B>,
        verdict: Verdict,
        responder: &Responder,
    ) -> Self {
        match verdict {
            Ok(allowed) if allowed.delay().is_zero() => Self::calling(&mut inner, request, allowed),
            Ok(allowed) => {
                Self::Delayed { delay: None, inner: clone_inner(&inner), request: Box::new(request), allowed }
            }
            Err(rejection) => Self::Rejected { response: responder.reject(&rejection) },
        }
    }

    pub(super) fn calling(inner: &mut S, mut request: Request<B>, allowed: Allowed) -> Self {
        request.extensions_mut().insert(allowed.clone());
        Self::Calling { response: inner.call(request), allowed }
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn new(state: State<S, B, S::Future>, responder: Responder) -> Self {
        Self { state, responder }
    }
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
                    let (head, verdict) = ready!(verdict.as_mut().poll(cx));
                    if let Taken::Deciding { inner, clone_inner, body, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        let request = Request::from_parts(head, body);
                        this.state.set(State::decided(inner, clone_inner, request, verdict, this.responder));
                    }
                }
                Projected::Delayed { delay, inner, allowed, .. } => {
                    let delay = delay.get_or_insert_with(|| Box::pin(sleep(allowed.delay())));
                    ready!(delay.as_mut().poll(cx));
                    ready!(inner.poll_ready(cx))?;
                    if let Taken::Delayed { mut inner, request, allowed, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        this.state.set(State::calling(&mut inner, *request, allowed));
                    }
                }
                Projected::Calling { response, allowed } => {
                    return response.poll(cx).map_ok(|response| this.responder.finish(response, allowed));
                }
                Projected::Rejected { response } => {
                    return Poll::Ready(Ok(std::mem::take(response).map(ResponseBody::own)));
                }
                // This is reached only if the inner service panicked and the future is polled again.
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
