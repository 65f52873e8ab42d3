//! The three ways in which a request can reach the limiter.

#[cfg(feature = "envoy")]
pub(crate) mod envoy;
mod forward_auth;
pub(crate) mod proxy;

#[cfg(feature = "envoy")]
pub(crate) use self::envoy::Envoy;
pub(crate) use self::{forward_auth::ForwardAuth, proxy::Proxy};
