//! The body of a response whose cost is read on the way to the client.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::{runtime::Handle, time::timeout};

use super::{settlement::Settlement, usage_event::UsageEventFilter};
use crate::{frontends::proxy::download::Download, lifetime::Lifetime};

/// The usage comes last, so a client could otherwise hang up just before it.
const READ_ON_FOR: Duration = Duration::from_secs(2);

type Polled = Option<hyper::Result<Frame<Bytes>>>;

/// If it is dropped before its end, the response is read on for a while.
pub(crate) struct Metered {
    /// It is taken when the response has ended, and that settles it.
    reading: Option<Box<Reading>>,
    lifetime: Lifetime,
}

pub(super) struct Reading {
    body: Download,
    settlement: Settlement,
    filter: Option<UsageEventFilter>,
    /// What ends the body, while the bytes that the filter held are passed on first.
    postponed: Option<Polled>,
    /// Whether the upstream has nothing more to send.
    has_ended: bool,
}

impl Metered {
    pub(super) fn new(reading: Reading, lifetime: Lifetime) -> Self {
        Self { reading: Some(Box::new(reading)), lifetime }
    }
}

impl Reading {
    pub(super) fn new(body: Download, mut settlement: Settlement, filter: Option<UsageEventFilter>) -> Self {
        let has_ended = body.is_end_stream();
        if has_ended {
            settlement.end_well();
        }
        Self { body, settlement, filter, postponed: None, has_ended }
    }

    /// Reads the rest for its cost alone.
    pub(super) async fn drain(mut self) {
        while !self.has_ended {
            poll_fn(|cx| self.poll(cx)).await;
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Polled> {
        if let Some(end) = self.postponed.take() {
            return Poll::Ready(end);
        }
        let polled = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let end = match polled.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => return Poll::Ready(Some(Ok(Frame::data(self.read(data))))),
            Some(Ok(Err(trailers))) => {
                trailers.trailers_ref().into_iter().for_each(|fields| self.settlement.read_fields(fields));
                Some(Ok(trailers))
            }
            Some(Err(error)) => Some(Err(error)),
            None => None,
        };
        self.has_ended = true;
        if !matches!(end, Some(Err(_))) {
            self.settlement.end_well();
        }
        match self.filter.take().map(UsageEventFilter::finish).filter(|held| !held.is_empty()) {
            Some(held) => {
                self.postponed = Some(end);
                Poll::Ready(Some(Ok(Frame::data(held))))
            }
            None => Poll::Ready(end),
        }
    }

    /// Returns the bytes for the client.
    fn read(&mut self, data: Bytes) -> Bytes {
        if self.body.is_end_stream() && self.filter.is_none() {
            self.has_ended = true;
            self.settlement.end_well();
        }
        let Some(documents) = &mut self.settlement.documents else { return data };
        match &mut self.filter {
            Some(filter) => filter.filter(data, documents),
            None => {
                documents.read_all(data.clone());
                data
            }
        }
    }
}

impl Body for Metered {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Polled> {
        let Some(reading) = &mut self.reading else { return Poll::Ready(None) };
        let polled = ready!(reading.poll(cx));
        // The request is settled before the client has its last bytes, so that the client's next request finds that done.
        // Trailers pass first, as the layer reads a gRPC status from them for `count_statuses`.
        let is_trailers = matches!(&polled, Some(Ok(frame)) if frame.is_trailers());
        if reading.has_ended && reading.postponed.is_none() && !is_trailers {
            self.reading = None;
        }
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        self.reading.as_ref().is_none_or(|reading| reading.has_ended && reading.postponed.is_none())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.reading {
            Some(reading) if reading.filter.is_some() || reading.postponed.is_some() => SizeHint::default(),
            Some(reading) => reading.body.size_hint(),
            None => SizeHint::with_exact(0),
        }
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        if let Some(reading) = self.reading.take().filter(|reading| !reading.has_ended) {
            read_on(&self.lifetime, reading.drain());
        }
    }
}

/// Lets `reading` go on for a while after its client has hung up. To drop it cancels the request, and settles it.
pub(super) fn read_on(lifetime: &Lifetime, reading: impl Future<Output = ()> + Send + 'static) {
    let Ok(runtime) = Handle::try_current() else { return };
    let reading = lifetime.cutting_off.clone().run_until_cancelled_owned(timeout(READ_ON_FOR, reading));
    lifetime.tasks.spawn_on(reading, &runtime);
}
