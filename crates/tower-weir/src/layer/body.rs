//! Gives back the charges of limits that do not count the response's status.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::grpc;
use crate::limiter::Which;
use crate::{limiter::Allowed, rules::Counting};

pin_project! {
    /// The body of a [`RateLimit`](crate::RateLimit) response: the inner service's, untouched, or that
    /// of a rejection.
    ///
    /// It is a `Body` if the inner one's chunks can be made from `Bytes`, as those of axum, tonic and
    /// hyper can.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        own: Bytes,
        // These wait for a gRPC status.
        at_trailers: Option<Box<Refunds>>,
        // Holds the request's slots until the body ends.
        admission: Option<Allowed>,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B) -> Self {
        Self { inner: Some(body), own: Bytes::new(), at_trailers: None, admission: None }
    }

    pub(super) fn own(bytes: Bytes) -> Self {
        Self { inner: None, own: bytes, at_trailers: None, admission: None }
    }

    pub(super) fn hold(&mut self, allowed: Allowed) {
        self.admission = Some(allowed);
    }

    pub(super) fn refund_at_trailers(&mut self, refunds: Refunds) {
        self.at_trailers = Some(Box::new(refunds));
    }
}

/// A body of your own, for a service around the layer that answers some requests itself.
impl<B> From<Bytes> for ResponseBody<B> {
    fn from(bytes: Bytes) -> Self {
        Self::own(bytes)
    }
}

/// An empty body, which some middleware needs to be able to make.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B: Body<Data: From<Bytes>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else {
            *this.admission = None;
            let own = std::mem::take(this.own);
            return Poll::Ready((!own.is_empty()).then(|| Ok(Frame::data(own.into()))));
        };
        let frame = ready!(inner.as_mut().poll_frame(cx));
        if let (Some(refunds), Some(Ok(frame))) = (&this.at_trailers, &frame)
            && let Some(status) = frame.trailers_ref().and_then(grpc::http_status)
        {
            refunds.apply(status);
        }
        if this.admission.is_some() && (!matches!(frame, Some(Ok(_))) || inner.is_end_stream()) {
            (*this.admission, *this.at_trailers) = (None, None);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.own.is_empty(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(self.own.len() as u64), B::size_hint)
    }
}

pub(super) struct Refunds {
    pub(super) allowed: Allowed,
    pub(super) counting: Vec<Counting>,
}

impl Refunds {
    pub(super) fn apply(&self, status: StatusCode) {
        for counting in self.counting.iter().filter(|counting| !counting.counts(status)) {
            self.allowed.settle(Which::One(counting.limit.name()), 0);
        }
    }
}

impl fmt::Debug for Refunds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refunds").finish_non_exhaustive()
    }
}
