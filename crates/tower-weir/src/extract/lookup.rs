//! A user's closure over a request, plain or async.

use std::{fmt, sync::Arc};

use http::request::Parts;

use crate::{
    error::{StoreError, StoreErrorKind},
    eventually::Eventually,
    observe::Throttle,
};

/// Any error. An async lookup can fail with whatever converts into one.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

type Outcome<T> = Eventually<Result<T, StoreError>>;
type Closure<T> = dyn Fn(&Parts) -> Outcome<T> + Send + Sync;

pub(crate) struct Lookup<T>(Arc<Closure<T>>);

impl<T: Send + 'static> Lookup<T> {
    pub(crate) fn plain(f: impl Fn(&Parts) -> T + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |parts| Eventually::Now(Ok(f(parts)))))
    }

    pub(crate) fn asynchronous<Fut, E>(f: impl Fn(&Parts) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Arc::new(move |parts| {
            let future = f(parts);
            Eventually::later(async move { future.await.map_err(|error| failed(&error.into())) })
        }))
    }

    pub(crate) fn call(&self, parts: &Parts) -> Outcome<T> {
        (self.0)(parts)
    }
}

fn failed(error: &BoxError) -> StoreError {
    static WARNING: Throttle = Throttle::new();
    let error = error.to_string();
    if let Some(requests) = WARNING.due() {
        tracing::warn!(requests, error, "a rule's lookup failed; its failure policy applies");
    }
    StoreError::new(StoreErrorKind::Lookup, format!("a lookup failed: {error}"))
}

impl<T> Clone for Lookup<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Lookup<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lookup")
    }
}
