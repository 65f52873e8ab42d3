//! The rules' own body for a denial, and the CORS headers that let a page read it.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Response,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        CONTENT_TYPE, ORIGIN, VARY,
    },
    request::Parts,
};

use crate::{limiter::Denied, rules::Presentation};

/// The rules' presentation, for one request.
pub(super) struct Presented {
    presentation: Arc<Presentation>,
    /// The entry of the list that the request's origin matches.
    origin: Option<HeaderValue>,
}

impl Presented {
    pub(super) fn new(presentation: &Arc<Presentation>, request: &Parts) -> Box<Self> {
        let listed = |wanted: &[u8]| presentation.origins.iter().find(|origin| origin.as_bytes() == wanted);
        let origin =
            request.headers.get(ORIGIN).and_then(|origin| listed(origin.as_bytes()).or(listed(b"*")));
        Box::new(Self { origin: origin.cloned(), presentation: presentation.clone() })
    }

    pub(super) fn denial(&self, denied: &Denied) -> Option<Response<Bytes>> {
        let (content_type, text) =
            self.presentation.body.as_ref().filter(|_| denied.store_error().is_none())?;
        let seconds = denied.retry_after()?.as_millis().div_ceil(1000).max(1);
        let mut response = Response::new(text.replace("{retry_after}", &seconds.to_string()).into());
        *response.status_mut() = denied.status();
        response.headers_mut().insert(CONTENT_TYPE, content_type.clone());
        Some(response)
    }

    /// Lets the page read a response that the layer has made itself.
    pub(super) fn allow(&self, headers: &mut HeaderMap) {
        if !self.presentation.origins.is_empty() {
            headers.append(VARY, HeaderValue::from_static("origin"));
        }
        let Some(origin) = &self.origin else { return };
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        if origin != "*" {
            headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
    }

    /// Lets the page read the quota headers, if it may read the response at all.
    pub(super) fn expose(&self, headers: &mut HeaderMap) {
        const NAMES: &str = "retry-after, ratelimit, ratelimit-limit, ratelimit-remaining, ratelimit-reset, ratelimit-policy, \
                             x-ratelimit-limit, x-ratelimit-remaining, x-ratelimit-reset";
        if self.origin.is_some() {
            headers.append(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(NAMES));
        }
    }
}
