//! What a rule reads from a request: the client's address, and the key.
//!
//! A new source of keys is one more kind of [`KeyBy`], and a word for it in `config/limit.rs`. An application's own
//! comes as a [`KeyExtractor`], an async `lookup`, or an axum `extractor`.

mod client_ip;
mod collect;
#[cfg(feature = "axum")]
mod extractor;
mod forwarded;
mod found;
mod host;
mod incoming;
mod key_by;
mod lookup;
mod peer;
mod proxy_watch;
mod secret;

pub use self::{
    client_ip::ClientIp,
    key_by::{KeyBy, KeyExtractor},
    lookup::BoxError,
    peer::PeerAddr,
};
pub(crate) use self::{
    client_ip::parse_networks,
    collect::collect,
    forwarded::KNOWN_HEADERS,
    found::{Found, Refusal},
    host::{hosts, plain_host},
    incoming::{Incoming, MatchedPattern},
    lookup::{Lookup, LookupResult},
    peer::NO_PEER,
};
