//! Counters in Redis.
//!
//! The `store` finds the server that holds a request's keys, through the `topology` if there are several, and queues a
//! job there. That server's `driver` sends it over a connection from `connect`, and hands out the answer.

mod background;
mod connect;
mod driver;
mod failure;
mod options;
mod primary;
mod store;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod topology;

pub(crate) use self::{
    background::Background,
    connect::facts::Facts,
    driver::Caller,
    failure::Failure,
    options::Options,
    primary::{Primary, Replies},
    store::RedisStore,
};
pub use self::{
    connect::{Credentials, RedisConfig},
    driver::{ServerHealth, ServerState},
};
