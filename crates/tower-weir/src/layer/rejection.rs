//! The responses to requests that are not let through.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};

use super::grpc::{self, Protocol};
use crate::{limiter::Denied, observe::Throttle, rules::KeyError};

/// Why the layer answers a request itself.
pub(super) enum Rejection {
    Denied(Denied),
    Key(KeyError),
}

pub(super) fn for_denied(denied: &Denied, protocol: &Protocol) -> Response<Bytes> {
    if let Protocol::Grpc(call) = protocol {
        let mut response = grpc::response(&call.content_type, grpc::code(denied), &denied.to_string());
        response.headers_mut().insert(grpc::PUSHBACK, grpc::pushback_ms(denied, call.timeout).into());
        return response;
    }
    if denied.store_error().is_some() {
        return plain_problem(denied.status(), &denied.to_string());
    }
    // Every request of a flood ends here, so this writes the text without building a JSON tree first.
    let mut json = Vec::with_capacity(224);
    json.extend(br#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#);
    json.extend(br#""title":"Quota exceeded","status":429,"violated-policies":["#);
    for (index, usage) in denied.violated().enumerate() {
        if index > 0 {
            json.push(b',');
        }
        let _ = serde_json::to_writer(&mut json, usage.limit().name());
    }
    json.extend(br#"],"retry_after_ms":"#);
    let _ = serde_json::to_writer(&mut json, &denied.retry_after().map(|wait| wait.as_millis() as u64));
    json.push(b'}');
    problem(denied.status(), json)
}

pub(super) fn for_key_error(error: &KeyError, protocol: &Protocol) -> Response<Bytes> {
    let detail = match error {
        KeyError::Missing(key) => format!("the request lacks its key; send {key}"),
        KeyError::Conflicting(key) => format!("the request has two values for {key}; send one"),
        KeyError::NoPeer => {
            log_no_peer();
            "the rate limiter was not given the peer's address".to_owned()
        }
    };
    let (status, code) = match error {
        KeyError::Missing(_) | KeyError::Conflicting(_) => (StatusCode::BAD_REQUEST, grpc::INVALID_ARGUMENT),
        KeyError::NoPeer => (StatusCode::INTERNAL_SERVER_ERROR, grpc::INTERNAL),
    };
    match protocol {
        Protocol::Http => plain_problem(status, &detail),
        Protocol::Grpc(call) => grpc::response(&call.content_type, code, &detail),
    }
}

fn log_no_peer() {
    static ERROR: Throttle = Throttle::new();
    if ERROR.due().is_some() {
        tracing::error!(
            "the peer's address is unknown: with axum, serve \
             `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, enable tower-weir's \
             `tonic` feature; otherwise put a `tower_weir::PeerAddr` in each request's extensions"
        );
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
