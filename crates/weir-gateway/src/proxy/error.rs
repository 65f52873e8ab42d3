//! The gateway's own error responses.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper_util::client::legacy;
use parking_lot::Mutex;
use serde_json::json;
use tower_weir::BoxError;

pub(super) enum ProxyError {
    /// The request does not name a path.
    Target,
    Body,
    Unreachable(BoxError),
    UnaskedUpgrade,
    Silent,
}

impl From<legacy::Error> for ProxyError {
    fn from(error: legacy::Error) -> Self {
        // hyper blames its user, which is us, for a body that the client broke off.
        let cause = error.source().and_then(|cause| cause.downcast_ref::<hyper::Error>());
        if cause.is_some_and(hyper::Error::is_user) { Self::Body } else { Self::Unreachable(error.into()) }
    }
}

impl From<hyper::Error> for ProxyError {
    fn from(error: hyper::Error) -> Self {
        if error.is_user() { Self::Body } else { Self::Unreachable(error.into()) }
    }
}

impl ProxyError {
    pub(super) fn into_response(self) -> Response<Full<Bytes>> {
        let (status, detail) = match &self {
            Self::Target => (StatusCode::BAD_REQUEST, "the request's target must be a path"),
            Self::Body => (StatusCode::BAD_REQUEST, "the request's body could not be read"),
            Self::Unreachable(_) => (StatusCode::BAD_GATEWAY, "the upstream failed"),
            Self::UnaskedUpgrade => (StatusCode::BAD_GATEWAY, "the upstream switched protocols unasked"),
            Self::Silent => (StatusCode::GATEWAY_TIMEOUT, "the upstream did not answer in time"),
        };
        if status.is_server_error() {
            self.report(status, detail);
        }
        let title = status.canonical_reason();
        let json =
            json!({ "type": "about:blank", "title": title, "status": status.as_u16(), "detail": detail });
        let mut response = Response::new(json.to_string().into());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        response
    }

    /// Logs at most a line a second, and nothing of the request, which may hold secrets.
    fn report(&self, status: StatusCode, detail: &str) {
        static LAST: Mutex<Option<Instant>> = Mutex::new(None);
        metrics::counter!("weir_upstream_errors_total", "status" => status.as_u16().to_string()).increment(1);
        let mut last = LAST.lock();
        if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
            *last = Some(Instant::now());
            let first: Option<&dyn Error> =
                if let Self::Unreachable(error) = self { Some(&**error) } else { None };
            let cause = std::iter::successors(first, |&error| error.source()).last();
            tracing::warn!(status = status.as_u16(), cause = cause.map(ToString::to_string), "{detail}");
        }
    }
}
