//! The responses to requests that are not let through.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{limiter::Denied, observe::Throttle, rules::Fault};

pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";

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

impl Denied {
    /// 429 if the request is over a quota, and 503 if the store is unavailable.
    pub fn status(&self) -> StatusCode {
        match self.store_error() {
            None => StatusCode::TOO_MANY_REQUESTS,
            Some(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// RESOURCE_EXHAUSTED or UNAVAILABLE.
    pub(super) fn grpc_code(&self) -> i32 {
        if self.store_error().is_none() { 8 } else { 14 }
    }

    /// A negative pushback tells a gRPC client not to retry.
    pub(super) fn pushback_ms(&self) -> i64 {
        self.retry_after().map_or(-1, |wait| wait.as_millis() as i64)
    }
}

pub(super) fn denial(denied: &Denied, protocol: &Protocol) -> Response<Bytes> {
    if let Protocol::Grpc(content_type) = protocol {
        let mut response = grpc(content_type, denied.grpc_code(), &denied.to_string());
        response.headers_mut().insert(PUSHBACK, denied.pushback_ms().into());
        return response;
    }
    if denied.store_error().is_some() {
        return plain_problem(denied.status(), &denied.to_string());
    }
    // Floods end here, so this skips building a JSON tree.
    let mut json = Vec::with_capacity(224);
    json.extend(br#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#);
    json.extend(br#""title":"Quota exceeded","status":429,"violated-policies":["#);
    for (n, usage) in denied.violated().enumerate() {
        json.extend(&b","[..n.min(1)]);
        let _ = serde_json::to_writer(&mut json, usage.limit().name());
    }
    json.extend(br#"],"retry_after_ms":"#);
    let _ = serde_json::to_writer(&mut json, &denied.retry_after().map(|wait| wait.as_millis() as u64));
    json.push(b'}');
    problem(denied.status(), json)
}

pub(super) fn fault(fault: &Fault, protocol: &Protocol) -> Response<Bytes> {
    let (status, code, detail) = match fault {
        Fault::MissingKey(key) => {
            (StatusCode::BAD_REQUEST, 3, format!("the request lacks its key; send {key}"))
        }
        Fault::ConflictingKeys(key) => {
            (StatusCode::BAD_REQUEST, 3, format!("the request has two values for {key}; send one"))
        }
        Fault::NoPeer => {
            static ERROR: Throttle = Throttle::new();
            if ERROR.due().is_some() {
                tracing::error!(
                    "the peer's address is unknown: with axum, serve \
                     `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, enable tower-weir's \
                     `tonic` feature; otherwise put a `tower_weir::PeerAddr` in each request's extensions"
                );
            }
            (
                StatusCode::INTERNAL_SERVER_ERROR,
                13,
                "the rate limiter was not given the peer's address".to_owned(),
            )
        }
    };
    match protocol {
        Protocol::Http => plain_problem(status, &detail),
        Protocol::Grpc(content_type) => grpc(content_type, code, &detail),
    }
}

fn plain_problem(status: StatusCode, detail: &str) -> Response<Bytes> {
    let title = status.canonical_reason();
    let json = serde_json::json!({ "type": "about:blank", "title": title, "status": status.as_u16(), "detail": detail });
    problem(status, json.to_string().into_bytes())
}

fn problem(status: StatusCode, json: Vec<u8>) -> Response<Bytes> {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    response
}

/// A trailers-only response. A gRPC client would read a plain 429 as UNAVAILABLE.
fn grpc(content_type: &HeaderValue, code: i32, message: &str) -> Response<Bytes> {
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
