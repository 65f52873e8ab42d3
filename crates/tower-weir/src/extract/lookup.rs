//! A user's async closure that finds something for a request.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http_body::Body;
use http_body_util::BodyExt;
use tokio::runtime::Handle;

use crate::{
    model::{StoreError, StoreErrorKind},
    observe::LogInterval,
};

/// Any error. An async lookup can fail with whatever converts into one.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a lookup found, if anything.
pub(crate) type LookupResult<T> = Result<Option<T>, StoreError>;
type Start<T> = dyn Fn(&Parts) -> BoxFuture<'static, LookupResult<T>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Lookup<T> {
    start: Arc<Start<T>>,
    pub(crate) warning: Arc<LogInterval>,
}

impl<T: Send + 'static> Lookup<T> {
    pub(crate) fn new<Fut, E>(start: impl Fn(&Parts) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<Option<T>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let start = move |parts: &Parts| -> BoxFuture<'static, LookupResult<T>> {
            let future = start(parts);
            Box::pin(async move { future.await.map_err(|error| failed(&error.into())) })
        };
        Self { start: Arc::new(start), warning: Arc::default() }
    }

    /// A lookup that takes longer than `timeout` has failed, as it would otherwise hang its request.
    pub(crate) fn start(&self, parts: &Parts, timeout: Duration) -> BoxFuture<'static, LookupResult<T>> {
        let mut lookup = (self.start)(parts);
        Box::pin(async move {
            // One that is answered from a cache needs no timer, and outside tokio there is none.
            if let Poll::Ready(result) = poll_fn(|cx| Poll::Ready(lookup.as_mut().poll(cx))).await {
                return result;
            }
            if Handle::try_current().is_err() {
                return lookup.await;
            }
            let late = |_| {
                failed(
                    &format!("it took over {timeout:?}; speed it up, or raise `Rule::lookup_timeout`").into(),
                )
            };
            tokio::time::timeout(timeout, lookup).await.map_err(late)?
        })
    }
}

fn failed(error: &BoxError) -> StoreError {
    StoreError::new(StoreErrorKind::Lookup, format!("a lookup failed: {error}"))
}

/// Reads a body whole, because the layer's response can carry only the inner service's body, or bytes.
pub(crate) async fn collect(body: impl Body<Error: Into<BoxError>>) -> Bytes {
    match body.collect().await {
        Ok(collected) => collected.to_bytes(),
        Err(error) => {
            tracing::warn!(error = %error.into(), "the body of a rejection failed, so it is sent without one");
            Bytes::new()
        }
    }
}
