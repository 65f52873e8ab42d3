//! The inner service, as a request takes it along.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::future::{BoxFuture, MaybeDone};
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};
use tower_service::Service;

use super::{
    admit::{Pass, Rest, Verdict},
    body::ResponseBody,
    hooks::OwnBody,
    respond::{Finished, Responder},
    unserved::RefundIfUnsent,
};
use crate::{
    extract::Refusal,
    limiter::{Allowed, Denied},
};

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
        Deciding {
            decision: BoxFuture<'static, Result<Allowed, Denied>>,
            rest: Rest,
            inner: Inner<S>,
            head: Parts,
            body: B,
        },
        // The same, for rules whose extractors and lookups need the request's head.
        LookingUp { verdict: BoxFuture<'static, (Parts, Verdict)>, inner: Inner<S>, body: B },
        // A leaky bucket holds the request back, or it has waited its turn. `inner` is not ready, so it holds no permit meanwhile.
        Delayed { delay: Option<Pin<Box<Sleep>>>, inner: S, request: Box<Request<B>>, pass: Pass, unsent: RefundIfUnsent },
        Calling { #[pin] response: F, pass: Pass },
        // The limits admitted the request, and an extractor has answered it.
        Refused { refusal: Refusal, pass: Pass },
        Rejected { response: Response<OwnBody> },
        Done,
    }
}

impl<S: Service<Request<B>> + Clone, B> State<S, B, S::Future> {
    pub(super) fn decided(
        mut inner: Inner<S>,
        (head, body): (Parts, B),
        verdict: Verdict,
        responder: &mut Responder,
    ) -> Self {
        let mut pass = match verdict {
            Ok(pass) => pass,
            Err(rejection) => return Self::Rejected { response: responder.reject(&rejection, &head) },
        };
        responder.remember(&head);
        let request = Request::from_parts(head, body);
        if let Some(refusal) = pass.refusal.take() {
            Self::Refused { refusal, pass }
        } else if inner.is_ready && pass.allowed.delay().is_zero() {
            Self::calling(&mut inner.service, request, pass)
        } else {
            let unsent = RefundIfUnsent::new(pass.allowed.clone());
            Self::Delayed {
                delay: None,
                inner: inner.release().service,
                request: Box::new(request),
                pass,
                unsent,
            }
        }
    }

    pub(super) fn calling(inner: &mut S, mut request: Request<B>, pass: Pass) -> Self {
        request.extensions_mut().insert(pass.allowed.clone());
        Self::Calling { response: inner.call(request), pass }
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn new(state: State<S, B, S::Future>, responder: Responder) -> Self {
        Self { state, responder }
    }
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let (response, pass) = match this.state.as_mut().project() {
                Projected::Deciding { decision, .. } => {
                    let decided = ready!(decision.as_mut().poll(cx));
                    if let Taken::Deciding { rest, inner, head, body, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        let verdict = rest.verdict(decided);
                        this.state.set(State::decided(inner, (head, body), verdict, this.responder));
                    }
                    continue;
                }
                Projected::LookingUp { verdict, .. } => {
                    let (head, verdict) = ready!(verdict.as_mut().poll(cx));
                    if let Taken::LookingUp { inner, body, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        this.state.set(State::decided(inner, (head, body), verdict, this.responder));
                    }
                    continue;
                }
                Projected::Delayed { delay, inner, pass, .. } => {
                    if !pass.allowed.delay().is_zero() {
                        let delay = delay.get_or_insert_with(|| Box::pin(sleep(pass.allowed.delay())));
                        ready!(delay.as_mut().poll(cx));
                    }
                    ready!(inner.poll_ready(cx))?;
                    if let Taken::Delayed { mut inner, request, pass, unsent, .. } =
                        this.state.as_mut().project_replace(State::Done)
                    {
                        unsent.set_sent(true);
                        this.state.set(State::calling(&mut inner, *request, pass));
                    }
                    continue;
                }
                Projected::Calling { response, pass } => {
                    (ready!(response.poll(cx))?.map(ResponseBody::inner), pass)
                }
                Projected::Refused { refusal, pass } => {
                    (Response::clone(refusal).map(ResponseBody::own), pass)
                }
                Projected::Rejected { response } => {
                    ready!(Pin::new(response.body_mut()).poll(cx));
                    let bytes = Pin::new(response.body_mut()).take_output().unwrap_or_default();
                    let response = std::mem::replace(response, Response::new(MaybeDone::Gone));
                    this.state.set(State::Done);
                    return Poll::Ready(Ok(response.map(|_| ResponseBody::own(bytes))));
                }
                // This is reached only if the future is polled again after its end, or after a panic.
                Projected::Done => return Poll::Pending,
            };
            match this.responder.finish(response, pass) {
                Finished::Inner(response) => {
                    // The caller may keep this future, which must not keep the request's slots.
                    this.state.set(State::Done);
                    return Poll::Ready(Ok(response));
                }
                Finished::Own(response) => this.state.set(State::Rejected { response }),
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

pub(super) struct Inner<S> {
    pub(super) service: S,
    pub(super) is_ready: bool,
}

impl<S: Clone> Inner<S> {
    /// Takes a service that was polled, along with whatever it has reserved, and leaves a fresh clone.
    pub(super) fn take(polled: &mut S) -> Self {
        let fresh = polled.clone();
        Self { service: std::mem::replace(polled, fresh), is_ready: true }
    }

    /// Gives up what the service has reserved, so that a request that waits holds no permit meanwhile.
    pub(super) fn release(self) -> Self {
        Self { service: self.service.clone(), is_ready: false }
    }
}
