//! A request's body on its way through.
//!
//! Its start is kept, so that it can be read while the request waits and sent again if the upstream drops it. Its
//! progress is watched, so that a long upload is not taken for a silent upstream.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, timeout_at};
use tower_weir::BoxError;

use super::{claims::Claims, error::ProxyError};

const MAX_KEPT: usize = 64 << 10;

/// The body as the client sends it, if there is one.
#[derive(Clone)]
pub(super) struct Upload(Option<Arc<Mutex<Source>>>);

struct Source {
    body: Incoming,
    claims: Arc<Claims>,
    length: Option<u64>,
    has_ended: bool,
    kept: Vec<Piece>,
    kept_bytes: usize,
    /// Whether `kept` holds all that has been read.
    is_whole: bool,
    /// Only the latest attempt may read.
    attempts: u32,
    last_progress: Instant,
    waits_for_client: bool,
    /// Is shown all of the body's data, once.
    watcher: Option<Box<Watcher>>,
}

type Watcher = dyn FnMut(&Bytes) + Send;

#[derive(Clone)]
enum Piece {
    Data(Bytes),
    Trailers(HeaderMap),
}

impl Source {
    /// Reads one more piece from the client, and keeps it if `keeps`.
    fn poll_piece(&mut self, cx: &mut Context<'_>, keeps: bool) -> Poll<Option<hyper::Result<Piece>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        self.waits_for_client = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        (self.waits_for_client, self.has_ended) = (false, frame.is_none() || self.body.is_end_stream());
        let piece = frame.map(|frame| {
            let trailers = |frame: Frame<Bytes>| {
                let mut trailers = frame.into_trailers().unwrap_or_default();
                self.claims.remove_from_trailers(&mut trailers);
                Piece::Trailers(trailers)
            };
            frame.into_data().map_or_else(trailers, Piece::Data)
        });
        if let (Some(Piece::Data(data)), Some(watcher)) = (&piece, &mut self.watcher) {
            watcher(data);
        }
        if let Some(piece) = &piece {
            if keeps {
                // Even an empty piece takes room.
                self.kept_bytes += piece.len().max(64);
                self.kept.push(piece.clone());
            } else {
                (self.is_whole, self.kept) = (false, Vec::new());
            }
        }
        Poll::Ready(piece.map(Ok))
    }
}

impl Piece {
    fn len(&self) -> usize {
        if let Self::Data(data) = self { data.len() } else { 0 }
    }
}

impl Upload {
    pub(super) fn new(body: Incoming, claims: &Arc<Claims>) -> Self {
        Self((!body.is_end_stream()).then(|| {
            Arc::new(Mutex::new(Source {
                length: body.size_hint().exact(),
                body,
                claims: claims.clone(),
                has_ended: false,
                kept: Vec::new(),
                kept_bytes: 0,
                is_whole: true,
                attempts: 0,
                last_progress: Instant::now(),
                waits_for_client: false,
                watcher: None,
            }))
        }))
    }

    fn source(&self) -> Option<MutexGuard<'_, Source>> {
        self.0.as_ref().map(|source| source.lock())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether so much is unread that the connection cannot take another request.
    pub(super) fn is_far_from_read(&self) -> bool {
        self.source()
            .is_some_and(|source| !source.has_ended && source.length.is_none_or(|length| length > 8 << 10))
    }

    /// Reads the body's start until the first attempt, as only a read shows that the client has hung up. It is ready
    /// only if the body is broken.
    pub(super) fn poll_read_ahead(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(mut source) = self.source() else { return Poll::Pending };
        while source.attempts == 0 && source.kept_bytes <= MAX_KEPT && !source.has_ended {
            if let Some(Err(_)) = ready!(source.poll_piece(cx, true)) {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// Shows the body's data to `watcher` as it is read. Call this before the first attempt.
    pub(super) fn watch(&self, mut watcher: impl FnMut(&Bytes) + Send + 'static) {
        let Some(mut source) = self.source() else { return };
        for piece in &source.kept {
            if let Piece::Data(data) = piece {
                watcher(data);
            }
        }
        source.watcher = Some(Box::new(watcher));
    }

    /// Reads the body to its end. It must then be [replaced](Self::replace) before it can be sent.
    pub(super) async fn read_whole(&self, max_bytes: usize, patience: Duration) -> Result<Bytes, ProxyError> {
        let mut attempt = self.attempt().ok_or(ProxyError::Body)?;
        if attempt.size_hint().lower() > max_bytes as u64 {
            return Err(ProxyError::TooLarge);
        }
        let read = async {
            // The pieces are copied, as a client could send each byte as a piece of its own.
            let mut body = Vec::new();
            while let Some(frame) = attempt.frame().await {
                let data = frame.map_err(|_| ProxyError::Body)?.into_data().unwrap_or_default();
                if body.len() + data.len() > max_bytes {
                    return Err(ProxyError::TooLarge);
                }
                body.extend_from_slice(&data);
            }
            Ok(body.into())
        };
        self.unless_stalled(patience, read).await?
    }

    /// Has every later attempt send `data`, in place of a body that has been read to its end.
    pub(super) fn replace(&self, data: Bytes) {
        if let Some(mut source) = self.source() {
            source.length = Some(data.len() as u64);
            source.kept = vec![Piece::Data(data)];
            source.is_whole = true;
        }
    }

    /// The body from its start, unless that is no longer kept.
    pub(super) fn attempt(&self) -> Option<Attempt> {
        let mut number = 0;
        if let Some(mut source) = self.source() {
            if !source.is_whole {
                return None;
            }
            number = source.attempts + 1;
            (source.attempts, source.waits_for_client) = (number, false);
        }
        Some(Attempt { upload: self.clone(), number, pieces: 0, bytes: 0 })
    }

    /// Waits for `response`, unless the upload stands still for `patience` first.
    pub(super) async fn unless_stalled<F: Future>(
        &self,
        patience: Duration,
        response: F,
    ) -> Result<F::Output, ProxyError> {
        let mut response = pin!(response);
        let mut since = Instant::now();
        loop {
            if let Ok(response) = timeout_at(since + patience, &mut response).await {
                return Ok(response);
            }
            match self.source() {
                Some(source) if source.last_progress > since => since = source.last_progress,
                Some(source) if source.waits_for_client => return Err(ProxyError::StalledBody),
                _ => return Err(ProxyError::Silent),
            }
        }
    }
}

/// The body as one attempt sends it to the upstream.
pub(super) struct Attempt {
    upload: Upload,
    number: u32,
    /// How much it has sent.
    pieces: usize,
    bytes: u64,
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { upload, number, pieces, bytes } = self.get_mut();
        let Some(mut source) = upload.source() else {
            return Poll::Ready(None);
        };
        if source.attempts != *number {
            return Poll::Ready(Some(Err("the request has been sent again".into())));
        }
        let keeps = source.is_whole && source.kept_bytes <= MAX_KEPT;
        let piece = match source.kept.get(*pieces) {
            Some(piece) => Some(piece.clone()),
            None => ready!(source.poll_piece(cx, keeps)).transpose()?,
        };
        source.last_progress = Instant::now();
        Poll::Ready(piece.map(|piece| {
            (*pieces, *bytes) = (*pieces + 1, *bytes + piece.len() as u64);
            Ok(match piece {
                Piece::Data(data) => Frame::data(data),
                Piece::Trailers(trailers) => Frame::trailers(trailers),
            })
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.upload.source().is_none_or(|source| source.has_ended && self.pieces >= source.kept.len())
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.upload.source().map_or(Some(0), |source| source.length);
        length
            .map_or_else(SizeHint::default, |length| SizeHint::with_exact(length.saturating_sub(self.bytes)))
    }
}
