use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, StatusCode};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::retry_after::pause;
use crate::{
    limiter::{Allowed, Limiter},
    model::{Key, Limit},
};

pin_project! {
    /// The body of a throttled HTTP call's response, untouched. The call holds its slots until this ends or is dropped.
    pub struct ThrottleBody<B> {
        #[pin]
        body: B,
        call: Option<Call>,
    }
}

/// A call that has had its turn.
pub(super) struct Call {
    pub(super) limiter: Limiter,
    pub(super) limit: Limit,
    pub(super) key: Key,
    pub(super) longest_block: Duration,
    pub(super) _slots: Allowed,
}

impl Call {
    /// Blocks the key, if a response's headers or trailers ask for a pause.
    pub(super) fn obey(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let time =
            pause(status, headers).map(|time| time.min(self.longest_block)).filter(|time| !time.is_zero())?;
        let limiter = self.limiter.clone();
        let limit = self.limit.clone();
        let key = self.key.clone();
        tracing::debug!(limit = limit.name(), %key, ?time, "pausing, as the other side asks");
        // The limiter reports a store that fails, and the caller still needs its response.
        Some(async move { _ = limiter.block(&limit, &key, time).await })
    }
}

impl<B> ThrottleBody<B> {
    pub(super) fn new(body: B, call: Option<Call>) -> Self {
        Self { body, call }
    }

    /// The client's own body. Any slots are then free.
    pub fn into_inner(self) -> B {
        self.body
    }
}

impl<B: Body> Body for ThrottleBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        let trailers = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
        if let Some((call, trailers)) = this.call.as_ref().zip(trailers)
            && let Some(block) = call.obey(StatusCode::OK, trailers)
        {
            call.limiter.start(block);
        }
        if trailers.is_some() || !matches!(frame, Some(Ok(_))) || this.body.is_end_stream() {
            *this.call = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: Default> Default for ThrottleBody<B> {
    fn default() -> Self {
        Self { body: B::default(), call: None }
    }
}

impl<B: fmt::Debug> fmt::Debug for ThrottleBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.body.fmt(f)
    }
}
