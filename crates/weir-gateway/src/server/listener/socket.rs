//! A client's socket, which notices a hang-up that hyper misses, and closes in stages.
//!
//! Closing a socket that has unread bytes resets it, and the client then loses the answer that it has not read yet. So
//! this first stops writing, and then reads and discards until the client has stopped too, within bounds.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

use crate::capacity::Room;

/// How often a socket that nobody reads is asked whether its client is still there.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(2);
const MAX_TIME: Duration = Duration::from_secs(15);
const MAX_BYTES: usize = 128 << 20;

pub(super) struct Socket {
    stream: TcpStream,
    may_send_more: Arc<AtomicBool>,
    closing: Option<Closing>,
    /// Whether a read is waiting, or has met the end. hyper then sees a hang-up by itself.
    is_awaited: bool,
    watch: Option<Pin<Box<Sleep>>>,
    /// It goes with the socket into a tunnel.
    _room: Room,
}

struct Closing {
    deadline: Instant,
    pause: Pin<Box<Sleep>>,
    discarded: usize,
}

impl Socket {
    /// Set the flag to whether the latest request has a body. Without one, no more is expected of the client.
    pub(super) fn new(stream: TcpStream, room: Room) -> (Self, Arc<AtomicBool>) {
        let may_send_more = Arc::new(AtomicBool::new(false));
        let socket = Self {
            stream,
            may_send_more: may_send_more.clone(),
            closing: None,
            is_awaited: true,
            watch: None,
            _room: room,
        };
        (socket, may_send_more)
    }

    /// hyper stops reading once it holds bytes that come after the request at hand, such as a stray line end. A client
    /// that then hangs up would keep its slots until the upstream answers.
    fn check_client(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if self.is_awaited || self.closing.is_some() {
            self.watch = None;
            return Ok(());
        }
        while self.watch.get_or_insert_with(|| Box::pin(sleep(WATCH_INTERVAL))).as_mut().poll(cx).is_ready() {
            self.watch = None;
            if let Some(Ok(state)) = self.stream.ready(Interest::READABLE).now_or_never()
                && state.is_read_closed()
            {
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the client has hung up"));
            }
        }
        Ok(())
    }
}

impl AsyncWrite for Socket {
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, may_send_more, closing, .. } = self.get_mut();
        if closing.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(cx))?;
        }
        let closing = closing.get_or_insert_with(|| Closing {
            deadline: Instant::now() + MAX_TIME,
            pause: Box::pin(sleep(MAX_PAUSE)),
            discarded: 0,
        });
        let mut scrap = [0; 16 << 10];
        while closing.discarded < MAX_BYTES && Instant::now() < closing.deadline {
            let mut scrap = ReadBuf::new(&mut scrap);
            match Pin::new(&mut *stream).poll_read(cx, &mut scrap) {
                Poll::Ready(Ok(())) if !scrap.filled().is_empty() => {
                    closing.discarded += scrap.filled().len();
                    closing.pause.as_mut().reset(closing.deadline.min(Instant::now() + MAX_PAUSE));
                }
                Poll::Pending if closing.discarded > 0 || may_send_more.load(Relaxed) => {
                    return closing.pause.as_mut().poll(cx).map(Ok);
                }
                _ => break,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this whenever the connection is polled.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_client(cx)?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.is_awaited = result.is_pending() || buffer.filled().len() == before;
        // These bytes may be the start of a head that is refused before its end has come.
        if !self.is_awaited {
            self.may_send_more.store(true, Relaxed);
        }
        result
    }
}
