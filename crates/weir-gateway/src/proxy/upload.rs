//! A request's body, watched so that a long upload is not taken for a silent upstream.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

pub(super) struct Upload {
    body: Incoming,
    progress: Progress,
}

/// When the upstream last took a piece of the body, if there is one.
#[derive(Clone)]
pub(super) struct Progress(Option<Arc<Mutex<Instant>>>);

impl Upload {
    pub(super) fn watch(body: Incoming) -> (Self, Progress) {
        let progress = Progress((!body.is_end_stream()).then(|| Arc::new(Mutex::new(Instant::now()))));
        (Self { body, progress: progress.clone() }, progress)
    }
}

impl Progress {
    /// Waits for `response`, unless the upload stands still for `patience` first.
    pub(super) async fn unless_stalled<F: Future>(
        self,
        patience: Duration,
        response: F,
    ) -> Option<F::Output> {
        let (mut response, mut since) = (pin!(response), Instant::now());
        loop {
            match timeout_at(since + patience, &mut response).await {
                Ok(response) => return Some(response),
                Err(_) => since = self.0.as_ref().map(|last| *last.lock()).filter(|last| *last > since)?,
            }
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(last) = &self.progress.0 {
            *last.lock() = Instant::now();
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
