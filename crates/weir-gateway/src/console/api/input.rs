//! The parts that several requests have, with errors in the API's own form.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use bytes::Bytes;
use http::{StatusCode, request::Parts};
use serde::{Deserialize, de::DeserializeOwned};
use tower_weir::{Key, Limit};

use crate::{
    console::{error::ApiError, state::Current},
    operator::{
        Named,
        refusals::{DEFAULT_SINCE, parse_since},
    },
};

/// A body of JSON. Its content type does not matter, as the token already keeps other sites' forms out.
pub(super) struct JsonBody<T>(pub(super) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))?;
        let body = serde_json::from_slice(&bytes);
        body.map(Self).map_err(|error| ApiError::bad_request(format!("the body is malformed: {error}")))
    }
}

/// The parameter `since`.
pub(in crate::console) struct Since(pub(in crate::console) Duration);

impl<S: Send + Sync> FromRequestParts<S> for Since {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct Parameters {
            since: Option<String>,
        }
        let Query(Parameters { since }) = Query::try_from_uri(&request.uri)?;
        Ok(Self(parse_since(since.as_deref().unwrap_or(DEFAULT_SINCE))?))
    }
}

/// The parameter `key`, as Redis stores it. That form has no secret, so it is safe in a URL.
pub(in crate::console) struct StoredKey(pub(in crate::console) Key);

impl<S: Send + Sync> FromRequestParts<S> for StoredKey {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct Parameters {
            key: String,
        }
        let Query(Parameters { key }) = Query::try_from_uri(&request.uri)?;
        Key::from_stored(key.trim()).map(Self).map_err(ApiError::bad_request)
    }
}

/// A key's plain value, or one for each part of a list of keys.
#[derive(Deserialize)]
#[serde(untagged, expecting = "`key` must be text, or a list with one text for each part of the limit's key")]
pub(super) enum Values {
    One(String),
    Number(u64),
    Several(Vec<String>),
}

impl Values {
    pub(super) fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(value) => vec![value],
            Self::Number(id) => vec![id.to_string()],
            Self::Several(values) => values,
        }
    }

    pub(super) fn under(self, limit: String, is_stored: bool) -> Named {
        Named { limit, key: self.into_vec(), stored: is_stored }
    }
}

impl Current {
    pub(super) fn limit(&self, name: &str) -> Result<Limit, ApiError> {
        self.catalog.limit(name).map_err(|error| ApiError::new(StatusCode::NOT_FOUND, error))
    }

    pub(super) fn check_may_change(&self) -> Result<(), ApiError> {
        match self.is_read_only {
            true => Err(ApiError::new(StatusCode::FORBIDDEN, "this console is read-only")),
            false => Ok(()),
        }
    }
}
