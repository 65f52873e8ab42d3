//! Decisions as axum's responses, and the client's address as its extractor.

use std::{convert::Infallible, net::IpAddr, sync::LazyLock};

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use http::{Extensions, HeaderMap, request::Parts};

use super::{
    grpc::Protocol,
    rejection::Rejection,
    reported::{AnyResponse, Reported, sealed},
};
use crate::{
    extract::ClientIp,
    limiter::{Allowed, Denied},
    model::ConfigError,
    rules::KeyError,
};

/// Extracts the client's address, as the enclosing [`RateLimitLayer`](crate::RateLimitLayer) finds it.
///
/// Without a layer that trusts proxies, it goes by a [`ClientIp`] in the request's extensions, as
/// `.layer(Extension(client_ip))` puts there. With neither, it is the peer's address.
///
/// ```
/// # use tower_weir::{ClientAddress, Key};
/// async fn login(ClientAddress(ip): ClientAddress) {
///     let key = Key::ip(ip);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientAddress(pub IpAddr);

impl<S: Sync> FromRequestParts<S> for ClientAddress {
    type Rejection = Rejection;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Rejection> {
        static DIRECT: LazyLock<ClientIp> = LazyLock::new(ClientIp::default);
        let client_ip = request.extensions.get().unwrap_or(&*DIRECT);
        client_ip.address(request).map(Self).ok_or(KeyError::NoPeer.into())
    }
}

/// The admission of the innermost enclosing layer, as `Extension<Allowed>` gives it.
impl<S: Sync> FromRequestParts<S> for Allowed {
    type Rejection = Rejection;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Rejection> {
        request.extensions.get().cloned().ok_or_else(|| {
            Rejection::misuse(ConfigError::new(
                "the handler takes `Allowed`, but no `RateLimitLayer` covers its route; add the layer after the route",
            ))
        })
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let mut response = self.render(&Protocol::Http).map(Into::into);
        if let Some(denied) = self.denied() {
            denied.add_to(&mut response);
            response.extensions_mut().get_or_insert_default::<Reported>().is_bare = true;
        }
        response
    }
}

impl IntoResponse for Denied {
    fn into_response(self) -> Response {
        Rejection::from(self).into_response()
    }
}

/// Adds `Retry-After` and the quota headers, as in `(denied.status(), denied, Json(error))`.
impl IntoResponseParts for Denied {
    type Error = Infallible;

    fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
        self.add_to(&mut response);
        Ok(response)
    }
}

/// Adds the quota headers, as in `(allowed, Json(body))`.
impl IntoResponseParts for Allowed {
    type Error = Infallible;

    fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
        self.add_to(&mut response);
        Ok(response)
    }
}

impl AnyResponse for ResponseParts {}

impl sealed::Parts for ResponseParts {
    fn headers(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn extensions(&mut self) -> &mut Extensions {
        self.extensions_mut()
    }
}
