//! The body of the upstream's response.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::pool::Loan;
use crate::capacity::Room;

pub(crate) struct Download {
    body: Incoming,
    /// Keeps the connection out of its pool until the body is dropped.
    loan: Option<Loan>,
}

impl Download {
    pub(super) fn new(body: Incoming, loan: Option<Loan>) -> Self {
        Self { body, loan }
    }

    /// The connection's place among the open files.
    pub(super) fn room(&self) -> Option<Arc<Room>> {
        self.loan.as_ref()?.room()
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
