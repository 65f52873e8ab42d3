//! Keys from axum's extractors. One runs before the rules are applied, and leaves its result in the request.

use std::{marker::PhantomData, sync::Arc};

use axum::{extract::FromRequestParts, response::IntoResponse};
use futures_util::future::BoxFuture;
use http::{Response, request::Parts};

use super::{
    found::{Found, Refusal},
    key_by::{Extract, KeyBy},
    lookup::collect,
};
use crate::model::Key;

impl KeyBy {
    /// A key made from any axum extractor, such as the one that authenticates your users.
    ///
    /// The extractor runs once for a request, however many rules and layers use it, and its value goes
    /// into the request's extensions. So the rule's closures can read it, and the handler can take an
    /// `Extension<T>`. If it rejects the request, that gets the extractor's own response. A 4xx is first counted by
    /// address, as a guess.
    ///
    /// `key` gives a [`Key`], or an `Option<Key>` for requests that may have [none](crate::MissingKey).
    ///
    /// ```
    /// # use axum::{extract::FromRequestParts, http::{StatusCode, request::Parts}};
    /// # use tower_weir::{Key, KeyBy, Quota, Rule};
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    /// # impl FromRequestParts<()> for User {
    /// #     type Rejection = StatusCode;
    /// #     async fn from_request_parts(_: &mut Parts, _: &()) -> Result<Self, StatusCode> { Ok(User { id: 1 }) }
    /// # }
    /// # let state = ();
    ///
    /// let rule = Rule::new("api", Quota::per_minute(100))
    ///     .key(KeyBy::extractor(state, |user: &User| Key::id(user.id)));
    /// ```
    ///
    /// So that a handler keeps its `Extension<T>`, the extractor also runs if the rule is off, in shadow or
    /// skipped, or the client is exempt. Its rejection is then ignored. It does not run for an exempt path
    /// or preflight.
    pub fn extractor<T, S, K>(state: S, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self
    where
        T: FromRequestParts<S> + Clone + Send + Sync + 'static,
        S: Send + Sync + 'static,
        K: Into<Option<Key>>, // The closure must give a key, such as `Key::id(user.id)`.
    {
        Self::from_extract(Arc::new(Extractor { state, key: Box::new(move |value| key(value).into()) }))
    }
}

type KeyOf<T> = dyn Fn(&T) -> Option<Key> + Send + Sync;

struct Extractor<T, S> {
    state: S,
    key: Box<KeyOf<T>>,
}

/// Says that the extractor `T` has run on this request.
#[derive(Clone)]
struct HasRun<T> {
    refusal: Option<Refusal>,
    extractor: PhantomData<T>,
}

impl<T, S> Extract for Extractor<T, S>
where
    T: FromRequestParts<S> + Clone + Send + Sync + 'static,
    S: Send + Sync + 'static,
{
    fn run<'a>(&'a self, request: &'a mut Parts) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if request.extensions.get::<HasRun<T>>().is_some() {
                return;
            }
            let extracted =
                T::from_request_parts(request, &self.state).await.map_err(IntoResponse::into_response);
            let refusal = match extracted {
                Ok(value) => {
                    request.extensions.insert(value);
                    None
                }
                Err(response) => {
                    let (head, body) = response.into_parts();
                    Some(Arc::new(Response::from_parts(head, collect(body).await)))
                }
            };
            request.extensions.insert(HasRun::<T> { refusal, extractor: PhantomData });
        })
    }

    fn find(&self, request: &Parts) -> Found {
        match request.extensions.get::<HasRun<T>>().and_then(|run| run.refusal.clone()) {
            Some(refusal) => Found::Refused(refusal),
            None => request.extensions.get().and_then(&self.key).into(),
        }
    }
}
