//! What is different for a gRPC call.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::limiter::Denied;

pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";
/// A client obeys a pushback however long it is, so beyond this it is told not to retry.
const LONGEST_PUSHBACK: Duration = Duration::from_secs(120);

pub(super) enum Protocol {
    Http,
    Grpc(Box<Call>),
}

pub(super) struct Call {
    /// The request's, which also tells gRPC-Web apart.
    pub(super) content_type: HeaderValue,
    pub(super) timeout: Option<Duration>,
}

impl Protocol {
    /// A gRPC rejection is an HTTP 200, which a cache could keep if the request were a GET.
    pub(super) fn of(request: &Parts) -> Self {
        if request.method != Method::POST {
            return Self::Http;
        }
        let kinds = ["application/grpc", "application/grpc-web", "application/grpc-web-text"];
        match request.headers.get(CONTENT_TYPE) {
            Some(content_type) if kinds.iter().any(|kind| is_kind(content_type, kind)) => {
                Self::Grpc(Box::new(Call {
                    content_type: content_type.clone(),
                    timeout: timeout(&request.headers),
                }))
            }
            _ => Self::Http,
        }
    }

    /// The status to count a response by, or `None` if that is still to come in its trailers.
    pub(super) fn status_of<B>(&self, response: &Response<B>) -> Option<StatusCode> {
        // The client chooses the content type, so that must not hide an ordinary status.
        if matches!(self, Self::Http) || response.status() != StatusCode::OK {
            return Some(response.status());
        }
        let headers = response.headers();
        // gRPC-Web has its trailers inside the body, where we do not look.
        let has_trailers = headers.get(CONTENT_TYPE).is_some_and(|kind| is_kind(kind, "application/grpc"));
        http_status(headers).or((!has_trailers).then_some(StatusCode::OK))
    }
}

/// Whether the content type is `kind`, with or without a suffix such as `+proto`.
fn is_kind(content_type: &HeaderValue, kind: &str) -> bool {
    let rest = content_type.as_bytes().strip_prefix(kind.as_bytes());
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

pub(crate) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// The customary HTTP equivalent of the `grpc-status` in headers or trailers.
pub(super) fn http_status(headers: &HeaderMap) -> Option<StatusCode> {
    const BY_CODE: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    let code: usize = headers.get("grpc-status")?.to_str().ok()?.parse().ok()?;
    // A client reads a code that it does not know as UNKNOWN.
    StatusCode::from_u16(*BY_CODE.get(code).unwrap_or(&500)).ok()
}

/// The gRPC code for one of the statuses that the layer rejects with.
pub(super) fn code(status: StatusCode) -> i32 {
    const INVALID_ARGUMENT: i32 = 3;
    const RESOURCE_EXHAUSTED: i32 = 8;
    const INTERNAL: i32 = 13;
    const UNAVAILABLE: i32 = 14;
    const UNAUTHENTICATED: i32 = 16;
    match status {
        StatusCode::BAD_REQUEST => INVALID_ARGUMENT,
        StatusCode::UNAUTHORIZED => UNAUTHENTICATED,
        StatusCode::TOO_MANY_REQUESTS => RESOURCE_EXHAUSTED,
        StatusCode::SERVICE_UNAVAILABLE => UNAVAILABLE,
        _ => INTERNAL,
    }
}

/// A negative pushback tells a gRPC client not to retry. It would otherwise hang until its `timeout`.
pub(super) fn pushback_ms(denied: &Denied, timeout: Option<Duration>) -> i64 {
    let longest = timeout.map_or(LONGEST_PUSHBACK, |timeout| timeout.min(LONGEST_PUSHBACK));
    denied.retry_after().filter(|wait| *wait <= longest).map_or(-1, |wait| wait.as_millis() as i64)
}

/// A trailers-only response. A gRPC client would read a plain 429 as UNAVAILABLE.
pub(super) fn response(content_type: &HeaderValue, status: StatusCode, message: &str) -> Response<Bytes> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type.clone());
    headers.insert("grpc-status", code(status).into());
    if let Ok(message) = utf8_percent_encode(message, ESCAPED).to_string().try_into() {
        headers.insert("grpc-message", message);
    }
    response
}
