//! Counters in Redis.
//!
//! The `store` finds the server that holds a request's keys, through the `topology` if there are several, and queues a
//! job there. That server's `driver` sends it over a connection from `connect`, and hands out the answer. Commands other
//! than the script go on a `side` connection.

mod background;
mod connect;
mod driver;
mod failure;
mod options;
mod side;
mod store;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod topology;

pub(crate) use self::{
    background::Background, driver::Caller, failure::Failure, options::Options, side::SideConnection,
    store::RedisStore,
};
pub use self::{
    connect::{Credentials, RedisConfig},
    driver::{ServerHealth, ServerState},
};
