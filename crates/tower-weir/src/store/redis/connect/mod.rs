//! From what the user says about Redis to an open connection.

mod config;
mod connector;
mod endpoint;
pub(crate) mod facts;
mod login;
mod url;

#[cfg(any(feature = "cluster", feature = "sentinel"))]
pub(crate) use self::endpoint::Node;
pub(crate) use self::{
    config::Location,
    connector::{Connection, Connector},
    endpoint::{CONNECT_TIMEOUT, Endpoint},
};
pub use self::{config::RedisConfig, login::Credentials};
