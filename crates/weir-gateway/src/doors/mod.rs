//! The three ways in which a request can reach the limiter.

pub(crate) mod envoy;
mod forward_auth;
mod proxy;

pub(crate) use self::{envoy::Envoy, forward_auth::ForwardAuth, proxy::Proxy};
