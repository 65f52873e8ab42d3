//! The gateway's own error responses.

use std::error::Error;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde_json::json;
use tower_weir::{BoxError, internal};

pub(super) enum ProxyError {
    /// The request does not name a path.
    Target,
    Host,
    Body,
    StalledBody,
    CodedRequest,
    /// The body is longer than the gateway reads to make sure of its usage.
    TooLarge,
    /// The upstream might answer the request without its usage. The text says what to change.
    Unbillable(&'static str),
    CodedResponse,
    Unreachable(BoxError),
    UnaskedUpgrade,
    Silent,
}

impl ProxyError {
    pub(super) fn sending(error: BoxError) -> Self {
        // hyper blames its user, which is us, for a body that the client broke off.
        let is_ours = causes(&*error).any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_user));
        if is_ours { Self::Body } else { Self::Unreachable(error) }
    }

    /// A gRPC call, which has this content type, gets a gRPC status.
    pub(super) fn into_response(self, grpc: Option<HeaderValue>) -> Response<Bytes> {
        const INVALID_ARGUMENT: u16 = 3;
        const DEADLINE_EXCEEDED: u16 = 4;
        const UNIMPLEMENTED: u16 = 12;
        const INTERNAL: u16 = 13;
        const UNAVAILABLE: u16 = 14;
        let (status, code, detail) = match &self {
            Self::Target => (StatusCode::BAD_REQUEST, INTERNAL, "the request's target must be a path"),
            Self::Host => (StatusCode::BAD_REQUEST, INTERNAL, "the request must have one valid Host header"),
            Self::Body => (StatusCode::BAD_REQUEST, INTERNAL, "the request's body could not be read"),
            Self::TooLarge => {
                (StatusCode::PAYLOAD_TOO_LARGE, INVALID_ARGUMENT, "the request's body is over 32 MiB")
            }
            Self::Unbillable(detail) => (StatusCode::BAD_REQUEST, INVALID_ARGUMENT, *detail),
            Self::StalledBody => {
                (StatusCode::REQUEST_TIMEOUT, DEADLINE_EXCEEDED, "the request's body did not come in time")
            }
            Self::CodedRequest => (
                StatusCode::NOT_IMPLEMENTED,
                UNIMPLEMENTED,
                "the only transfer coding is chunked; use Content-Encoding",
            ),
            Self::CodedResponse => (
                StatusCode::BAD_GATEWAY,
                UNAVAILABLE,
                "the upstream used a transfer coding other than chunked",
            ),
            Self::Unreachable(_) => (StatusCode::BAD_GATEWAY, UNAVAILABLE, "the upstream failed"),
            Self::UnaskedUpgrade => {
                (StatusCode::BAD_GATEWAY, UNAVAILABLE, "the upstream switched protocols unasked")
            }
            Self::Silent => {
                (StatusCode::GATEWAY_TIMEOUT, DEADLINE_EXCEEDED, "the upstream did not answer in time")
            }
        };
        if matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT) {
            self.report(status, detail);
        }

        let mut response = Response::new(Bytes::new());
        if let Some(content_type) = grpc {
            response.headers_mut().insert(CONTENT_TYPE, content_type);
            response.headers_mut().insert("grpc-status", code.into());
            response.headers_mut().insert("grpc-message", HeaderValue::from_static(detail));
            return response;
        }
        let title = status.canonical_reason();
        let json =
            json!({ "type": "about:blank", "title": title, "status": status.as_u16(), "detail": detail });
        (*response.status_mut(), *response.body_mut()) = (status, json.to_string().into());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        response
    }

    /// Logs nothing of the request, which may hold secrets.
    fn report(&self, status: StatusCode, detail: &str) {
        static WARNING: internal::LogInterval = internal::LogInterval::of(std::time::Duration::from_secs(1));
        metrics::counter!("weir_upstream_errors_total", "status" => status.as_u16().to_string()).increment(1);
        if WARNING.is_due() {
            let cause = if let Self::Unreachable(error) = self { causes(&**error).last() } else { None };
            tracing::warn!(status = status.as_u16(), cause = cause.map(ToString::to_string), "{detail}");
        }
    }
}

/// An error, and then each that led to it.
pub(super) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
