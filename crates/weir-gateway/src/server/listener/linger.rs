//! Closes a connection in stages.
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

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

const MAX_PAUSE: Duration = Duration::from_secs(2);
const MAX_TIME: Duration = Duration::from_secs(15);
const MAX_BYTES: usize = 128 << 20;

pub(super) struct Lingering {
    stream: TcpStream,
    has_body: Arc<AtomicBool>,
    closing: Option<Closing>,
}

struct Closing {
    deadline: Instant,
    pause: Pin<Box<Sleep>>,
    discarded: usize,
}

impl Lingering {
    /// Set the flag to whether the latest request has a body. Without one, no more is expected of the client.
    pub(super) fn new(stream: TcpStream) -> (Self, Arc<AtomicBool>) {
        let has_body = Arc::new(AtomicBool::new(false));
        (Self { stream, has_body: has_body.clone(), closing: None }, has_body)
    }
}

impl AsyncWrite for Lingering {
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, has_body, closing } = self.get_mut();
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
                Poll::Pending if closing.discarded > 0 || has_body.load(Relaxed) => {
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

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

impl AsyncRead for Lingering {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}
