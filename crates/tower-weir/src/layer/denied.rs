//! A [`Denied`] in the terms of HTTP and gRPC, so that a handler can return one with `?`.

use http::StatusCode;

use crate::limiter::Denied;

impl Denied {
    /// 429 if the request is over a quota, and 503 if the store is unavailable.
    pub fn status(&self) -> StatusCode {
        match self.store_error() {
            None => StatusCode::TOO_MANY_REQUESTS,
            Some(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Denied {
    fn into_response(self) -> axum::response::Response {
        use super::{headers, rejection, respond::Unrendered};

        let mut response = rejection::for_denied(&self, &super::grpc::Protocol::Http);
        headers::retry_after(response.headers_mut(), &self);
        let report =
            headers::Report { usages: self.usages(), denied: Some(&self), clock: &Default::default() };
        headers::write(&report, response.headers_mut(), crate::rules::Styles::default());
        response.extensions_mut().insert(self.clone());
        response.extensions_mut().insert(Unrendered);
        response.map(Into::into)
    }
}

/// RESOURCE_EXHAUSTED or UNAVAILABLE, with `grpc-retry-pushback-ms`.
#[cfg(feature = "tonic")]
impl From<Denied> for tonic::Status {
    fn from(denied: Denied) -> Self {
        let mut status = Self::new(super::grpc::code(&denied).into(), denied.to_string());
        status.metadata_mut().insert(super::grpc::PUSHBACK, super::grpc::pushback_ms(&denied, None).into());
        status
    }
}
