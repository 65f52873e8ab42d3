//! A user's async closure that finds something for a request.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::request::Parts;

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

impl<T: 'static> Lookup<T> {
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

    pub(crate) fn start(&self, parts: &Parts) -> BoxFuture<'static, LookupResult<T>> {
        (self.start)(parts)
    }
}

fn failed(error: &BoxError) -> StoreError {
    StoreError::new(StoreErrorKind::Lookup, format!("a lookup failed: {error}"))
}
