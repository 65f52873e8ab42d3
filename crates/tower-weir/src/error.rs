//! The two errors: a setting that cannot work, and a store that did not answer.

use std::{error::Error, fmt, sync::Arc};

/// A setting that cannot work. The message names the cause and the fix, and never a password.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print errors with `Debug`, and the message is written for that reader.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for ConfigError {}

/// Why a limit could not be checked.
#[derive(Clone, Debug)]
pub struct StoreError(Arc<(StoreErrorKind, String)>);

/// The kinds of [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// Redis could not be reached, or the connection broke.
    Connection,
    /// Redis did not answer before the deadline.
    Timeout,
    /// Redis refused the credentials, or the ACL refused a command.
    Auth,
    /// The server is a replica.
    ReadOnly,
    /// Redis is at `maxmemory`.
    OutOfMemory,
    /// Redis answered with another error, or with something unreadable.
    Server,
    /// The key holds something that Weir did not write. Other keys are unaffected.
    BadKey,
    /// Redis is answering, but this instance has more requests than it can send in time.
    Overloaded,
    /// An async lookup of the key or the quota failed.
    Lookup,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into())))
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> StoreErrorKind {
        self.0.0
    }
}

impl StoreErrorKind {
    /// Whether the server is in trouble, rather than this process or one key.
    pub(crate) fn blames_server(self) -> bool {
        !matches!(self, Self::Overloaded | Self::BadKey)
    }

    /// The kind's label in metrics and logs.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Timeout => "timeout",
            Self::Auth => "auth",
            Self::ReadOnly => "read_only",
            Self::OutOfMemory => "out_of_memory",
            Self::Server => "server",
            Self::BadKey => "bad_key",
            Self::Overloaded => "overloaded",
            Self::Lookup => "lookup",
        }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl Error for StoreError {}
