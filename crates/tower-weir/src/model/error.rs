//! The errors: a setting that cannot work, and a store that did not answer.

use std::{error::Error, fmt, sync::Arc};

/// A setting that cannot work. The message names the cause and the fix, and never a password.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
    /// The user's own value, as the message quotes it.
    quoted: Option<String>,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), quoted: None }
    }

    /// An error whose message quotes the user's `value`.
    pub(crate) fn quoting(value: &str, message: impl FnOnce(&str) -> String) -> Self {
        let quoted = quote(value);
        Self { message: message(&quoted), quoted: Some(quoted) }
    }

    /// The usual form: `invalid <what> "<value>": <problem>`.
    pub(crate) fn invalid(what: &str, value: &str, problem: impl fmt::Display) -> Self {
        Self::quoting(value, |value| format!("invalid {what} {value}: {problem}"))
    }

    /// The same error with `text` quoted in place of the value, which may be a secret.
    #[cfg(feature = "toml")]
    pub(crate) fn showing(self, text: &str) -> Self {
        match &self.quoted {
            Some(quoted) => Self::quoting(text, |text| self.message.replacen(quoted, text, 1)),
            None => self,
        }
    }
}

/// `text` as a message shows it: in quotes, on one line, and of bounded length.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((cut, _)) => format!("{:?}…", &text[..cut]),
        None => format!("{text:?}"),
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
pub struct StoreError(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: StoreErrorKind,
    message: String,
}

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
    /// Redis is answering, but this instance has more requests than it can send in time, is short of
    /// CPU, or waits for a pool that the application has exhausted.
    Overloaded,
    /// An async lookup of the key or the quota failed, or the quota comes from a request and the call had none.
    Lookup,
    /// The call asks for what its limit cannot do. The message says what to change.
    Invalid,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into() }))
    }

    /// The same error, with a `fix` added if the ACL may be to blame.
    pub(crate) fn needing(self, fix: &str) -> Self {
        if self.kind() == StoreErrorKind::Auth {
            Self::new(self.kind(), format!("{self}: {fix}"))
        } else {
            self
        }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> StoreErrorKind {
        self.0.kind
    }
}

impl StoreErrorKind {
    pub(crate) const ALL: [Self; 10] = [
        Self::Connection,
        Self::Timeout,
        Self::Auth,
        Self::ReadOnly,
        Self::OutOfMemory,
        Self::Server,
        Self::BadKey,
        Self::Overloaded,
        Self::Lookup,
        Self::Invalid,
    ];

    /// Whether the server is in trouble, rather than this process or one key.
    pub(crate) fn blames_server(self) -> bool {
        !matches!(self, Self::Overloaded | Self::BadKey | Self::Lookup | Self::Invalid)
    }

    /// Whether asking again later can help. An ACL or a proxy that refuses a command will go on doing so.
    pub(crate) fn is_temporary(self) -> bool {
        matches!(self, Self::Connection | Self::Timeout | Self::Overloaded)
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
            Self::Invalid => "invalid",
        }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl Error for StoreError {}

/// Why a block or a live override was not made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ChangeError {
    /// It cannot work, so trying again will not help.
    Invalid(ConfigError),
    /// The store failed. The change may have been made, and it is safe to try again.
    Store(StoreError),
}

impl From<ConfigError> for ChangeError {
    fn from(error: ConfigError) -> Self {
        Self::Invalid(error)
    }
}

impl From<StoreError> for ChangeError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl fmt::Display for ChangeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(error) => error.fmt(f),
            Self::Store(error) => error.fmt(f),
        }
    }
}

impl Error for ChangeError {}
