//! Rate limiting for tower, axum and tonic services, shared between instances through Redis.

mod algorithm;
mod charge;
mod clock;
mod error;
mod eventually;
mod key;
mod limit;
mod limiter;
mod observe;
mod quota;
mod store;
mod table;
mod words;

pub use deadpool_redis;

pub use self::{
    charge::Charge,
    clock::{Clock, ManualClock},
    error::{ConfigError, StoreError, StoreErrorKind},
    key::Key,
    limit::{FailurePolicy, Limit},
    limiter::{Allowed, DecidedBy, Denied, Limiter, LimiterBuilder, Reservation, Usage},
    quota::{Algorithm, Quota},
    store::redis::RedisConfig,
};
