//! What Redis's errors mean for a request.

use redis::{ErrorKind, RedisError};

use crate::error::{StoreError, StoreErrorKind};

/// Each version of Redis words it differently inside a script.
const ACL_REFUSALS: [&str; 3] = ["NOPERM", "user executing the script", "ACL failure"];

/// A host and a port.
pub(super) type Address = (String, u16);

/// Why a request got no answer. After any but `Error`, it certainly did not run.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(crate) enum Failure {
    Error(StoreError),
    /// The slot has another owner.
    Moved(Address),
    /// The key has moved ahead of its slot.
    Ask(Address),
    /// The slot is being moved, and takes only one key at a time until that ends.
    Split,
}

impl Failure {
    /// Reads the error from a command that named `keys` keys.
    pub(super) fn of(server: &str, error: &RedisError, keys: usize) -> Self {
        let address = error.redirect_node().and_then(|(node, _)| {
            let (host, port) = node.rsplit_once(':')?;
            Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
        });
        match (error.code(), address) {
            (Some("MOVED"), Some(address)) => Self::Moved(address),
            // Redis 6.2 answers ASK if any key is missing, though others may still be here.
            (Some("ASK" | "TRYAGAIN"), _) if keys > 1 => Self::Split,
            (Some("ASK"), Some(address)) => Self::Ask(address),
            _ => Self::Error(store_error(server, error)),
        }
    }

    pub(super) fn outside_cluster(self) -> Self {
        match self {
            Self::Error(_) => self,
            _ => Self::Error(StoreError::new(
                StoreErrorKind::Server,
                "this Redis is part of a Cluster; use `RedisConfig::cluster`, or `cluster = [...]` in [store]",
            )),
        }
    }

    /// For callers that do not follow redirections any further.
    pub(crate) fn into_error(self) -> StoreError {
        match self {
            Self::Error(error) => error,
            _ => StoreError::new(StoreErrorKind::Server, "the Cluster's nodes keep redirecting the request"),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Error(error)
    }
}

pub(super) fn store_error(server: &str, error: &RedisError) -> StoreError {
    let mut text = error.to_string();
    // A server that does not know AUTH or HELLO quotes their arguments, password and all.
    text.truncate(text.find(", with args beginning with").unwrap_or(text.len()));
    // Redis 6.2 reports what fails inside a script as a plain ERR, with the code in the text.
    let says = |codes: &[&str]| codes.iter().any(|code| error.code() == Some(code) || text.contains(code));
    let (kind, fix) = match error.kind() {
        ErrorKind::Io | ErrorKind::Parse => (StoreErrorKind::Connection, ""),
        kind if kind == ErrorKind::AuthenticationFailed || says(&["NOAUTH", "WRONGPASS"]) => {
            (StoreErrorKind::Auth, "; check the username and password")
        }
        _ if says(&ACL_REFUSALS) => (StoreErrorKind::Auth, "; check the user's ACL"),
        _ if says(&["READONLY"]) => (StoreErrorKind::ReadOnly, "; connect to the primary"),
        _ if says(&["OOM"]) => (StoreErrorKind::OutOfMemory, "; raise maxmemory"),
        _ => (StoreErrorKind::Server, ""),
    };
    StoreError::new(kind, format!("Redis at {server}: {text}{fix}"))
}

/// The error for a request whose deadline has passed. If Redis is not `silent`, the cause is load.
pub(super) fn expired(server: &str, silent: bool) -> StoreError {
    if silent {
        StoreError::new(StoreErrorKind::Timeout, format!("Redis at {server} did not answer in time"))
    } else {
        StoreError::new(
            StoreErrorKind::Overloaded,
            format!("too many requests are waiting for Redis at {server}"),
        )
    }
}

/// The error for `keys`, of which the script could not use one.
pub(super) fn bad_key(keys: &str, fault: &str) -> StoreError {
    let refused = ACL_REFUSALS.iter().any(|refusal| fault.contains(refusal));
    let fix = if refused { "check the user's ACL" } else { "reset or delete it" };
    StoreError::new(StoreErrorKind::BadKey, format!("cannot use the Redis key {keys} ({fault}); {fix}"))
}

/// The driver missed a deadline. That says nothing about Redis, so it must not open the gate.
pub(super) fn stalled() -> StoreError {
    StoreError::new(StoreErrorKind::Overloaded, "the runtime that talks to Redis is too busy, or not running")
}

pub(super) fn abandoned() -> StoreError {
    StoreError::new(
        StoreErrorKind::Connection,
        "the task that talks to Redis ended; its runtime must keep running, with I/O and time enabled",
    )
}

pub(super) fn unreadable(server: &str) -> StoreError {
    StoreError::new(StoreErrorKind::Server, format!("the reply from {server} is not what Redis would send"))
}
