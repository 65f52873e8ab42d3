//! Counters in Redis.
//!
//! The `store` finds the server that holds a request's keys, through the `topology` if there are several, and queues a
//! job there. That server's `driver` sends it over a connection from `connect`, and hands out the answer. If that
//! answer is lost, `resolve` reads it from its receipt. The `markers` show when a server has lost data.

mod background;
mod connect;
mod driver;
mod failure;
mod markers;
mod options;
mod primary;
mod replies;
mod resolve;
mod store;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod topology;

pub(crate) use self::{
    background::Background,
    driver::Caller,
    failure::{Confirmation, Failure, Resolution},
    options::Options,
    primary::Primary,
    replies::Replies,
    store::RedisStore,
};
pub use self::{
    connect::{Credentials, RedisConfig},
    driver::{ServerHealth, ServerState},
};
