//! The console's errors, each of which is a status and `{"error": "…"}`.

use axum::{
    Json,
    extract::rejection::QueryRejection,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::json;
use tower_weir::{BoxError, ChangeError, StoreError, StoreErrorKind};

#[derive(Debug)]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    pub(super) text: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, text: impl ToString) -> Self {
        Self { status, text: text.to_string() }
    }

    pub(super) fn bad_request(text: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let is_the_callers = matches!(error.kind(), StoreErrorKind::Invalid);
        Self::new(
            if is_the_callers { StatusCode::BAD_REQUEST } else { StatusCode::SERVICE_UNAVAILABLE },
            error,
        )
    }
}

/// Whatever is not Redis's fault is a mistake in the request.
impl From<BoxError> for ApiError {
    fn from(error: BoxError) -> Self {
        match (error.downcast_ref::<StoreError>(), error.downcast_ref()) {
            (Some(error), _) | (_, Some(ChangeError::Store(error))) => error.clone().into(),
            _ => Self::bad_request(error),
        }
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "error": self.text }))).into_response()
    }
}

pub(super) async fn no_route() -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        "there is no such route; the manual's page on the console lists them",
    )
}
