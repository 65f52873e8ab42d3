//! Why a request is not let through, and the response that says so.

use std::{error::Error, fmt};

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};

use super::{
    grpc::{self, Protocol},
    headers::PROBLEM_JSON,
};
use crate::{
    extract::{NO_PEER, NoPlan},
    limiter::Denied,
    model::{ConfigError, StoreError},
    rules::KeyError,
};

/// Why the layer answers a request itself, or cannot answer a question about one.
///
/// `Display` is safe to show to the client. With the `axum` feature it is a response, so a handler can
/// return it with `?`.
#[derive(Clone, Debug)]
pub struct Rejection(Cause);

#[derive(Clone, Debug)]
enum Cause {
    Denied(Denied),
    Key(KeyError),
    /// The application asked for a limit or a layer that is not there.
    Misuse(Box<ConfigError>),
}

impl Rejection {
    /// 429 over a quota, 503 if the store is unavailable, 400 for a key that is missing or given twice, and
    /// 500 for a mistake in the application's wiring. For a question about a request that an extractor rejects, it is that
    /// extractor's.
    pub fn status(&self) -> StatusCode {
        match &self.0 {
            Cause::Denied(denied) => denied.status(),
            Cause::Key(KeyError::Missing(_) | KeyError::Conflicting(_)) => StatusCode::BAD_REQUEST,
            Cause::Key(KeyError::NoCredential(_) | KeyError::NoPlan(NoPlan::Invalid)) => {
                StatusCode::UNAUTHORIZED
            }
            Cause::Key(KeyError::NoPlan(NoPlan::TooManyGuesses)) => StatusCode::TOO_MANY_REQUESTS,
            Cause::Key(KeyError::NoPlan(NoPlan::Unavailable)) => StatusCode::SERVICE_UNAVAILABLE,
            Cause::Key(KeyError::Refused(refusal)) => refusal.status(),
            Cause::Key(KeyError::NoPeer) | Cause::Misuse(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The denial, if the status is 429 or 503.
    pub fn denied(&self) -> Option<&Denied> {
        match &self.0 {
            Cause::Denied(denied) => Some(denied),
            Cause::Key(_) | Cause::Misuse(_) => None,
        }
    }

    pub(super) fn unavailable(error: StoreError) -> Self {
        Denied::unavailable(error).into()
    }

    pub(super) fn misuse(error: ConfigError) -> Self {
        Self(Cause::Misuse(Box::new(error)))
    }

    /// The response when no hook gives one, without quota headers.
    pub(super) fn render(&self, protocol: &Protocol) -> Response<Bytes> {
        if let Cause::Key(KeyError::Refused(refusal)) = &self.0 {
            return Response::clone(refusal);
        }
        match (protocol, self.denied()) {
            (Protocol::Grpc(call), _) => grpc::response(&call.content_type, self.status(), &self.to_string()),
            (Protocol::Http, Some(denied)) if denied.store_error().is_none() => {
                quota_exceeded(denied, denied.status())
            }
            (Protocol::Http, _) => {
                let status = self.status();
                let detail = self.to_string();
                let title = status.canonical_reason();
                let json = serde_json::json!({ "type": "about:blank", "title": title, "status": status.as_u16(), "detail": detail });
                let mut response = problem(status, json.to_string().into_bytes());
                if status == StatusCode::UNAUTHORIZED {
                    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
                } else if matches!(self.0, Cause::Key(KeyError::NoPlan(_))) {
                    response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
                }
                response
            }
        }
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
}

impl From<Denied> for Rejection {
    fn from(denied: Denied) -> Self {
        Self(Cause::Denied(denied))
    }
}

impl From<KeyError> for Rejection {
    fn from(error: KeyError) -> Self {
        Self(Cause::Key(error))
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Denied(denied) => denied.fmt(f),
            Cause::Key(KeyError::Missing(key)) => write!(f, "the request lacks its key; send {key}"),
            Cause::Key(KeyError::Conflicting(key)) => {
                write!(
                    f,
                    "the request has two values for {key}, or one that can be read in two ways; send one, plainly"
                )
            }
            Cause::Key(KeyError::NoCredential(key)) => write!(f, "the request has no key; send {key}"),
            Cause::Key(KeyError::NoPlan(NoPlan::Invalid)) => f.write_str("the key is not valid"),
            Cause::Key(KeyError::NoPlan(NoPlan::TooManyGuesses)) => {
                f.write_str("too many keys from this address were not valid; retry in a second")
            }
            Cause::Key(KeyError::NoPlan(NoPlan::Unavailable)) => {
                f.write_str("the key cannot be checked at the moment")
            }
            Cause::Key(KeyError::NoPeer) => f.write_str(NO_PEER),
            Cause::Key(KeyError::Refused(refusal)) => {
                write!(f, "the request was rejected with {}", refusal.status())
            }
            Cause::Misuse(error) => error.fmt(f),
        }
    }
}

impl Error for Rejection {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.denied()?.source()
    }
}

pub(super) fn quota_exceeded(denied: &Denied, status: StatusCode) -> Response<Bytes> {
    problem(status, quota_exceeded_json(denied, status))
}

/// Every request of a flood ends here, so this writes the text without building a JSON tree first.
pub(super) fn quota_exceeded_json(denied: &Denied, status: StatusCode) -> Vec<u8> {
    let mut json = Vec::with_capacity(224);
    json.extend(br#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#);
    json.extend(br#""title":"Quota exceeded","status":"#);
    json.extend(status.as_str().as_bytes());
    json.extend(br#","violated-policies":["#);
    let mut last = None;
    for name in denied.violated().map(|usage| usage.limit().name()) {
        match last.replace(name) {
            // A request can have several keys under one limit.
            Some(last) if last == name => continue,
            Some(_) => json.push(b','),
            None => {}
        }
        let _ = serde_json::to_writer(&mut json, name);
    }
    json.extend(br#"],"retry_after_ms":"#);
    let _ = serde_json::to_writer(&mut json, &denied.retry_after().map(|wait| wait.as_millis() as u64));
    if let Some(usage) = denied.longest().filter(|usage| usage.tenant().is_some()) {
        json.extend(
            if usage.is_over_share() { r#","short":"share""# } else { r#","short":"pool""# }.as_bytes(),
        );
    }
    json.push(b'}');
    json
}

fn problem(status: StatusCode, json: Vec<u8>) -> Response<Bytes> {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    // The quota headers follow, and growing the map for them would hash every name again.
    response.headers_mut().reserve(8);
    response.headers_mut().insert(CONTENT_TYPE, PROBLEM_JSON);
    response
}
