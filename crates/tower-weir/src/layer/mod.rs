//! The tower middleware.
//!
//! The `service` has the rules select a request's charges, and `admit` has the limiter decide them. The
//! `future` waits for that, then for any delay, then for the inner service. `respond` then finishes the
//! response with its `headers`, or renders a `rejection`.

mod admit;
mod body;
mod denied;
mod future;
mod grpc;
mod handle;
mod headers;
mod refunds;
mod rejection;
mod respond;
mod service;

pub use self::{body::ResponseBody, future::ResponseFuture, handle::RateLimitLayer, service::RateLimit};
