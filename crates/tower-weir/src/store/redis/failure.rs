//! What Redis's errors mean for a job. A new kind of error is told apart in [`store_error`], and may be sent
//! again only if it is in [`BEFORE_ANY_WRITE`].

use std::sync::{Arc, OnceLock};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use redis::{ErrorKind, RedisError};
use tokio::sync::oneshot;

use crate::{
    model::{StoreError, StoreErrorKind},
    store::Answer,
};

/// Each version of Redis words an ACL's refusal differently inside a script.
const ACL_REFUSALS: [&str; 3] = ["NOPERM", "user executing the script", "ACL failure"];
/// Redis gives these before a script has written anything. The first two are a proxy's, for a shard that is
/// unavailable. The next two are Upstash's, for an account that has used up its commands.
const BEFORE_ANY_WRITE: [&str; 15] = [
    "Connection refused",
    "no upstream host",
    "max requests limit exceeded",
    "max daily request limit exceeded",
    "max number of clients",
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOAUTH",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "TRYAGAIN",
];

/// A host and a port.
pub(super) type Address = (String, u16);

/// Why a job got no answer.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub(crate) enum Failure {
    /// The job certainly changed nothing, so it is safe to send again.
    NotRun(StoreError),
    /// Redis may have run the job, so it must never be sent again.
    MayHaveRun(StoreError),
    /// The job was sent, and had no answer by its deadline. The answer can still come before the caller looks.
    Overdue(StoreError, Arc<OnceLock<Answer>>),
    /// Redis may have run the job, but it has a receipt, so it will be known later whether it ran.
    Unconfirmed(StoreError, Confirmation),
    /// The driver's runtime did not run until after the deadline. The job may have run.
    DriverStalled(Option<Confirmation>),
    /// The job did not run, because its charges cannot share a script. Send them one by one.
    Split,
    /// The job did not run, because the store has just found out that it is a Cluster. Send it again.
    Rerouted,
    /// The job did not run, because its Cluster slot has another owner.
    Moved(Address),
    /// The job did not run, because its key has moved to another node ahead of its slot.
    Ask(Address),
}

/// What became of a job that had no answer in time.
#[derive(Clone, Debug)]
pub(crate) enum Resolution {
    Ran(Answer),
    /// It changed nothing, and never will.
    NotRun,
    /// Its receipt may have expired or been lost, or its runtime has ended.
    Unknown,
}

pub(crate) type Confirmation = Shared<BoxFuture<'static, Resolution>>;

/// Waits for the `result` of a job whose caller has already been told that it failed.
pub(super) fn confirmation(result: oneshot::Receiver<Result<Answer, Failure>>) -> Confirmation {
    let resolve = async {
        match result.await {
            Ok(Ok(answer)) => Resolution::Ran(answer),
            Ok(Err(Failure::Unconfirmed(_, confirmation))) => confirmation.await,
            Ok(Err(failure)) if !failure.may_have_run() => Resolution::NotRun,
            Ok(Err(_)) | Err(_) => Resolution::Unknown,
        }
    };
    resolve.boxed().shared()
}

impl Failure {
    /// Reads Redis's refusal of a command. If the command `can_split`, its keys could also be sent in smaller groups.
    pub(super) fn from_reply(server: &str, error: &RedisError, can_split: bool) -> Self {
        let address = error.redirect_node().and_then(|(node, _)| {
            let (host, port) = node.rsplit_once(':')?;
            Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
        });
        match (error.code(), address) {
            (Some("MOVED"), Some(address)) => Self::Moved(address),
            // Redis 6.2 answers ASK if any key is missing, though others may still be here.
            (Some("ASK" | "TRYAGAIN" | "CROSSSLOT"), _) if can_split => Self::Split,
            (Some("ASK"), Some(address)) => Self::Ask(address),
            _ if mentions(error, &BEFORE_ANY_WRITE) => Self::NotRun(store_error(server, error)),
            _ => Self::MayHaveRun(store_error(server, error)),
        }
    }

    pub(crate) fn may_have_run(&self) -> bool {
        matches!(
            self,
            Self::MayHaveRun(_) | Self::Overdue(..) | Self::Unconfirmed(..) | Self::DriverStalled(_)
        )
    }

    /// Gives a way to find out whether the job ran, if it has a receipt.
    pub(crate) fn confirmation(&self) -> Option<&Confirmation> {
        match self {
            Self::Unconfirmed(_, confirmation) | Self::DriverStalled(Some(confirmation)) => {
                Some(confirmation)
            }
            _ => None,
        }
    }

    /// The error to report, once no redirection is followed any further.
    pub(crate) fn into_error(self) -> StoreError {
        match self {
            Self::NotRun(error)
            | Self::MayHaveRun(error)
            | Self::Overdue(error, _)
            | Self::Unconfirmed(error, _) => error,
            // This says nothing about Redis, so it must not fail open.
            Self::DriverStalled(_) => StoreError::new(
                StoreErrorKind::Overloaded,
                "the runtime that talked to Redis is too busy, or not running",
            ),
            Self::Split | Self::Rerouted | Self::Moved(_) | Self::Ask(_) => StoreError::new(
                StoreErrorKind::Server,
                "the Cluster's nodes keep redirecting the request; check the addresses that they announce, in \
                 cluster-announce-ip and cluster-announce-hostname",
            ),
        }
    }
}

/// Gives an error of the client or the server its kind, and adds the likely fix.
pub(super) fn store_error(server: &str, error: &RedisError) -> StoreError {
    let (kind, fix) = match error.kind() {
        // Redis says this in answer to whatever comes first, which may be AUTH.
        _ if mentions(error, &["max number of clients"]) => {
            (StoreErrorKind::Connection, "; raise maxclients")
        }
        ErrorKind::Io | ErrorKind::Parse => (StoreErrorKind::Connection, ""),
        kind if kind == ErrorKind::AuthenticationFailed || mentions(error, &["NOAUTH", "WRONGPASS"]) => {
            (StoreErrorKind::Auth, "; check the username and password")
        }
        _ if mentions(error, &ACL_REFUSALS) => (StoreErrorKind::Auth, "; check the user's ACL"),
        _ if mentions(error, &["READONLY"]) => (StoreErrorKind::ReadOnly, "; connect to the primary"),
        _ if mentions(error, &["OOM"]) => (StoreErrorKind::OutOfMemory, "; raise maxmemory"),
        _ => (StoreErrorKind::Server, ""),
    };
    StoreError::new(kind, format!("Redis at {server}: {}{fix}", text(error)))
}

pub(super) fn is_refused_by_acl(error: &RedisError) -> bool {
    mentions(error, &ACL_REFUSALS)
}

/// Whether the server would have refused any command just now.
pub(super) fn is_passing(error: &RedisError) -> bool {
    mentions(error, &BEFORE_ANY_WRITE)
}

/// Redis 6.2 reports what fails inside a script as a plain ERR, with the real code in the text.
fn mentions(error: &RedisError, codes: &[&str]) -> bool {
    let text = text(error);
    codes.iter().any(|code| error.code() == Some(code) || text.contains(code))
}

/// A server that does not know AUTH or HELLO quotes their arguments, so this cuts those off.
fn text(error: &RedisError) -> String {
    let mut text = error.to_string();
    if let Some(arguments) = text.find(", with args beginning with") {
        text.truncate(arguments);
    }
    text
}

pub(super) fn timed_out(server: &str) -> StoreError {
    StoreError::new(StoreErrorKind::Timeout, format!("Redis at {server} did not answer in time"))
}

/// For a job that ran out of time or room although Redis was not silent.
pub(super) fn overloaded(server: &str) -> StoreError {
    StoreError::new(
        StoreErrorKind::Overloaded,
        format!("too many requests are waiting for Redis at {server}, or this process is short of CPU"),
    )
}

/// For a job that named `keys`, of which the script could not use one.
pub(super) fn bad_key(keys: &str, problem: &str) -> StoreError {
    let refused = ACL_REFUSALS.iter().any(|refusal| problem.contains(refusal));
    let fix = if refused { "check the user's ACL" } else { "reset or delete it" };
    StoreError::new(StoreErrorKind::BadKey, format!("cannot use the Redis key {keys} ({problem}); {fix}"))
}

/// Redis is not to blame for this, so it counts as load and does not fail open.
pub(super) fn driver_ended() -> StoreError {
    StoreError::new(
        StoreErrorKind::Overloaded,
        "the task that talks to Redis ended; its runtime must keep running, with I/O and time enabled",
    )
}

pub(super) fn unreadable(server: &str) -> StoreError {
    StoreError::new(StoreErrorKind::Server, format!("the reply from {server} is not what Redis would send"))
}
