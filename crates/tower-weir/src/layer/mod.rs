//! The tower middleware.
//!
//! The `service` hands a request to `admit`, which has the rules select its charges and the limiter decide
//! them. The `future` waits for that, then for any delay, then for the inner service. `respond` then
//! finishes the response with its `headers`, which include what the handler has `reported`, or renders a
//! `rejection`.

mod admit;
mod body;
mod future;
pub(crate) mod grpc;
mod headers;
mod hooks;
mod rate_limit_layer;
mod rejection;
mod reported;
mod respond;
mod service;
mod shared;
#[cfg_attr(not(feature = "toml"), allow(dead_code, unreachable_pub, reason = "the gateway uses it too"))]
pub(crate) mod unserved;
#[cfg(feature = "axum")]
mod with_axum;
#[cfg(feature = "tonic")]
mod with_tonic;

#[cfg(feature = "axum")]
pub use self::with_axum::ClientAddress;
pub use self::{
    body::ResponseBody, future::ResponseFuture, hooks::HookResponse, rate_limit_layer::RateLimitLayer,
    rejection::Rejection, reported::AnyResponse, service::RateLimit,
};
