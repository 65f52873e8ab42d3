//! Who may use the console, and the headers that keep a browser from misusing it.
//!
//! The token travels only in the `Authorization` header. There is no cookie, so a browser never adds it to another site's request.

use axum::{
    Extension,
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{
        AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY,
        WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
    },
};
use tower_weir::{BoxError, Key};

use super::{error::ApiError, pages};

#[derive(Clone)]
pub(crate) struct Access {
    /// Only hashes are compared, so the time that a comparison takes says nothing about the token.
    pub(crate) token_hash: Key,
    pub(crate) is_read_only: bool,
}

impl Access {
    pub(crate) fn new(token: &str, is_read_only: bool) -> Self {
        Self { token_hash: Key::secret(token), is_read_only }
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let line = headers.get(AUTHORIZATION).and_then(|line| line.to_str().ok()?.split_once(' '));
        line.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && Key::secret(token.trim()) == self.token_hash
        })
    }
}

pub(crate) fn fresh_token() -> Result<String, BoxError> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub(super) async fn guard(Extension(access): Extension<Access>, request: Request, next: Next) -> Response {
    let is_admitted = access.admits(request.headers());
    let mut response = if request.uri().path() == "/" && request.method() == Method::GET {
        // A browser cannot send the header with its first request. So even the refusal is the empty page, which asks for the token.
        let status = if is_admitted { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
        (status, fresh_token().map(|nonce| pages::frame(&nonce)).map_err(ApiError::from)).into_response()
    } else if !request.method().is_safe() && is_cross_site(request.headers()) {
        ApiError::new(StatusCode::FORBIDDEN, "a request from another site may change nothing").into_response()
    } else if !is_admitted {
        ApiError::new(StatusCode::UNAUTHORIZED, "send the console's token as `Authorization: Bearer TOKEN`")
            .into_response()
    } else {
        next.run(request).await
    };

    let headers = response.headers_mut();
    if !is_admitted {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    headers
        .entry(CONTENT_SECURITY_POLICY)
        .or_insert(HeaderValue::from_static("default-src 'none'; frame-ancestors 'none'"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Browsers say so themselves on HTTPS and on loopback. Elsewhere the origin is compared with the host.
fn is_cross_site(headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    headers.get(ORIGIN).is_some_and(|origin| {
        let host = origin.to_str().ok().and_then(|origin| Some(origin.split_once("://")?.1));
        host.is_none() || host != headers.get(HOST).and_then(|host| host.to_str().ok())
    })
}
