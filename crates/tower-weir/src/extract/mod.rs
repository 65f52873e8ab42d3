//! What a rule reads from a request: the client's address, and the key.
//!
//! A new source of keys is one more kind of [`KeyBy`], with its way to `find` one, and a word for it in `config/limit.rs`. An application's own
//! comes as a [`KeyExtractor`], an async `lookup`, or an axum `extractor`.

mod authorization;
mod client_ip;
#[cfg(feature = "axum")]
mod extractor;
mod find;
mod forwarded;
mod found;
mod host;
mod incoming;
mod key_by;
mod lookup;
pub(crate) mod named;
mod networks;
mod outline;
mod peer;
#[cfg_attr(
    not(feature = "toml"),
    allow(dead_code, unreachable_pub, reason = "only the gateway looks plans up")
)]
pub(crate) mod plan;
mod proxy_watch;
mod route;
#[cfg(feature = "toml")]
mod typed;

pub use self::{
    client_ip::ClientIp,
    key_by::{KeyBy, KeyExtractor},
    lookup::BoxError,
    peer::PeerAddr,
};
pub(crate) use self::{
    forwarded::KNOWN_HEADERS,
    found::{Found, Refusal},
    host::{hosts, plain_host},
    incoming::Incoming,
    lookup::{Lookup, LookupResult, collect},
    networks::Networks,
    peer::NO_PEER,
    plan::{NoPlan, Plan},
    route::{MatchedPattern, Nesting},
};
