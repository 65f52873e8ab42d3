//! From what the user says about Redis to an open connection.

mod config;
mod connector;
mod credentials;
mod endpoint;
pub(crate) mod facts;
mod login;
mod url;

pub(crate) use self::{
    config::Location,
    connector::{Connection, Connector},
    endpoint::{CONNECT_TIMEOUT, Endpoint, Node},
};
pub use self::{config::RedisConfig, credentials::Credentials};
