//! Counters in Redis.
//!
//! The `store` finds the `server` that holds a request's keys, and puts a `job` in its queue. That
//! server's `driver` takes jobs off the queue, packs them into a `batch` as the `script` expects, sends
//! it over a connection from the `connector`, and hands out the answers.

mod aside;
mod background;
mod batch;
mod breaker;
#[cfg(feature = "cluster")]
mod cluster;
mod config;
mod connector;
mod credentials;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod discovery;
mod driver;
mod endpoint;
mod facts;
mod failure;
mod job;
mod login;
mod options;
mod probe;
mod script;
#[cfg(feature = "sentinel")]
mod sentinel;
mod server;
mod store;
mod url;

pub(crate) use self::{
    aside::Aside, background::Background, failure::Failure, job::Caller, options::Options, store::RedisStore,
};
pub use self::{
    breaker::{ServerHealth, ServerState},
    config::RedisConfig,
    credentials::Credentials,
};
