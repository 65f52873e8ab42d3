//! The warning that Redis may evict our keys.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;

use super::{endpoint::CONNECT_TIMEOUT, options::Options};

/// Warns once if the server may evict limiter keys. Says nothing if it does not let us see.
pub(super) async fn check(mut client: MultiplexedConnection, server: String, options: Arc<Options>) {
    let mut command = redis::cmd("INFO");
    let info = command.arg("memory").query_async::<String>(&mut client);
    let Ok(Ok(info)) = tokio::time::timeout(CONNECT_TIMEOUT, info).await else { return };
    let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name));
    if let (Some(limit), Some(policy)) = (field("maxmemory:"), field("maxmemory_policy:"))
        && limit != "0"
        && policy != "noeviction"
    {
        options.eviction_warning.call_once(|| {
            tracing::warn!(
                %server,
                policy,
                "Redis may evict limiter keys, which resets their quotas early; set maxmemory-policy to noeviction"
            );
        });
    }
}
