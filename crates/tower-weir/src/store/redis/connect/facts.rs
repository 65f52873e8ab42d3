//! What a server says about itself, and what follows from that.

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisResult, cmd};

use super::{
    connector::{Connection, Connector},
    endpoint::CONNECT_TIMEOUT,
};
use crate::{
    model::{Key, StoreError, identity},
    store::redis::{
        failure::{is_passing, is_refused_by_acl, store_error, timed_out},
        options::Options,
    },
};

/// Whether a server answers `INFO`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Info {
    Unasked,
    Answered,
    Withheld,
}

/// The reply to `INFO`.
pub(crate) struct Facts(pub(crate) String);

impl Facts {
    pub(crate) fn get(&self, field: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
    }

    /// The eviction policy, if it can take our keys.
    pub(crate) fn evicts_by(&self) -> Option<&str> {
        self.get("maxmemory_policy")
            .filter(|policy| *policy != "noeviction" && self.get("maxmemory") != Some("0"))
    }
}

/// Connects, and the first time finds out what kind of server this is. That must come before any script, as a proxy
/// with shards behind it runs a script on the shard of its first key, and so miscounts the others without an error.
pub(crate) async fn connect(
    connector: &Connector,
    info: &Mutex<Info>,
    options: &Options,
) -> Result<Connection, StoreError> {
    let mut connection = connector.connect().await?;
    let server = connector.to_string();
    if *info.lock() != Info::Unasked {
        return Ok(connection);
    }
    // A proxy hangs up on INFO or does not know it. A Redis that is just stopping hangs up too, so this takes
    // several tries, with a command that works between them.
    for _ in 0..2 {
        match ask(&mut connection, &cmd("INFO"), &server).await? {
            Ok(text) => {
                review(&Facts(text), &server, options);
                *info.lock() = Info::Answered;
                return Ok(connection);
            }
            Err(error) if is_refused_by_acl(&error) => {
                *info.lock() = Info::Withheld;
                return Ok(connection);
            }
            Err(error) if is_passing(&error) => return Err(store_error(&server, &error)),
            Err(_) => connection = connector.connect().await?,
        }
        let name = identity::redis_key_beside(&options.prefix, &Key::global(), "marker");
        match ask::<redis::Value>(&mut connection, cmd("EXISTS").arg(name), &server).await? {
            Err(error) if error.redirect_node().is_none() => return Err(store_error(&server, &error)),
            _ => {}
        }
    }
    assume_shards(&server, options);
    *info.lock() = Info::Withheld;
    Ok(connection)
}

async fn ask<T: FromRedisValue>(
    connection: &mut Connection,
    command: &Cmd,
    server: &str,
) -> Result<RedisResult<T>, StoreError> {
    tokio::time::timeout(CONNECT_TIMEOUT, command.query_async(&mut connection.client))
        .await
        .map_err(|_| timed_out(server))
}

fn review(facts: &Facts, server: &str, options: &Options) {
    if facts.get("redis_version").or(facts.get("valkey_version")).is_none() {
        assume_shards(server, options);
    }
    if let Some(policy) = facts.evicts_by()
        && options.set_evicts()
    {
        tracing::warn!(
            server,
            policy,
            "Redis may evict limiter keys, which resets their quotas early; set maxmemory-policy to noeviction"
        );
    }
}

fn assume_shards(server: &str, options: &Options) {
    if !options.is_sharded() {
        tracing::info!(
            server,
            "this endpoint looks like a proxy with shards behind it; each key gets its own script"
        );
        options.set_sharded();
    }
}
