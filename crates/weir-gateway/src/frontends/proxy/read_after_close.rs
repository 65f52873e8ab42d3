//! An HTTP/2 connection that reads on after the upstream has closed it.
//!
//! h2 gives up at the first write that fails. The upstream's last answers and its GOAWAY, which says which calls never
//! ran, may still be unread then. So such a write is thrown away, and the end of the reading ends the connection.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use hyper_util::{
    client::legacy::connect::{Connected, Connection, HttpConnector},
    rt::TokioIo,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tower::util::MapResponse;

pub(super) type Connector = MapResponse<HttpConnector, fn(TokioIo<TcpStream>) -> TokioIo<ReadsOn>>;

pub(super) fn connector(tcp: HttpConnector) -> Connector {
    MapResponse::new(tcp, |stream| TokioIo::new(ReadsOn(stream.into_inner())))
}

pub(super) struct ReadsOn(TcpStream);

fn unless_closed(result: io::Result<usize>, length: usize) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            Ok(length)
        }
        result => result,
    }
}

impl AsyncWrite for ReadsOn {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        Pin::new(&mut self.0).poll_write_vectored(cx, slices).map(|result| unless_closed(result, length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

impl AsyncRead for ReadsOn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Connection for ReadsOn {
    fn connected(&self) -> Connected {
        self.0.connected()
    }
}
