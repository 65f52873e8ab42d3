//! Keeps a tower client under another service's limit, across all instances.

mod body;
mod layer;
mod retry_after;
mod service;

pub use self::{
    body::ThrottleBody,
    layer::ThrottleLayer,
    retry_after::retry_after,
    service::{AnyCall, FairBy, HttpCall, NoTenants, Tenants, Throttle, ThrottleFuture},
};
