//! Keeps a tower client under another service's limit, across all instances.

mod handle;
mod retry_after;
mod service;

pub use self::{
    handle::ThrottleLayer,
    retry_after::retry_after,
    service::{AnyCall, HttpCall, Throttle, ThrottleFuture},
};
