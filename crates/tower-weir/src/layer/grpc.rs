//! What is different for a gRPC call.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::limiter::Denied;

pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";
pub(super) const INVALID_ARGUMENT: i32 = 3;
const RESOURCE_EXHAUSTED: i32 = 8;
pub(super) const INTERNAL: i32 = 13;
const UNAVAILABLE: i32 = 14;

pub(super) enum Protocol {
    Http,
    /// With the request's content type, which also tells gRPC-Web apart.
    Grpc(HeaderValue),
}

impl Protocol {
    pub(super) fn of(request: &Parts) -> Self {
        match request.headers.get(CONTENT_TYPE) {
            Some(kind) if kind.as_bytes().starts_with(b"application/grpc") => Self::Grpc(kind.clone()),
            _ => Self::Http,
        }
    }

    /// gRPC sends its failures as 200, with a code that has a customary HTTP equivalent.
    pub(super) fn status_of<B>(&self, response: &Response<B>) -> StatusCode {
        const BY_CODE: [u16; 17] =
            [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
        let equivalent = || {
            let Self::Grpc(_) = self else { return None };
            let code: usize = response.headers().get("grpc-status")?.to_str().ok()?.parse().ok()?;
            StatusCode::from_u16(*BY_CODE.get(code)?).ok()
        };
        // The client chooses the content type, so that must not hide an ordinary status.
        equivalent().filter(|_| response.status() == StatusCode::OK).unwrap_or(response.status())
    }
}

pub(super) fn code(denied: &Denied) -> i32 {
    if denied.store_error().is_none() { RESOURCE_EXHAUSTED } else { UNAVAILABLE }
}

/// A negative pushback tells a gRPC client not to retry.
pub(super) fn pushback_ms(denied: &Denied) -> i64 {
    denied.retry_after().map_or(-1, |wait| wait.as_millis() as i64)
}

/// A trailers-only response. A gRPC client would read a plain 429 as UNAVAILABLE.
pub(super) fn response(content_type: &HeaderValue, code: i32, message: &str) -> Response<Bytes> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type.clone());
    headers.insert("grpc-status", code.into());
    if let Ok(message) = utf8_percent_encode(message, ESCAPED).to_string().try_into() {
        headers.insert("grpc-message", message);
    }
    response
}
