//! What a server says about itself, and the warnings that follow from it.

use std::{sync::Arc, time::SystemTime};

use super::{connector::Connector, endpoint::CONNECT_TIMEOUT};
use crate::{
    model::{StoreError, StoreErrorKind},
    store::redis::{
        failure::{store_error, timed_out},
        options::Options,
    },
};

/// The reply to `INFO`.
pub(crate) struct Facts {
    info: String,
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    pub(crate) read_at: SystemTime,
}

impl Facts {
    pub(crate) fn get(&self, field: &str) -> Option<&str> {
        self.info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
    }

    /// The eviction policy, if it can take our keys.
    pub(crate) fn evicts_by(&self) -> Option<&str> {
        self.get("maxmemory_policy")
            .filter(|policy| *policy != "noeviction" && self.get("maxmemory") != Some("0"))
    }
}

/// Uses a connection of its own, because a proxy may hang up on a command that it does not know. A pool does not get
/// it back: if the server was demoted meanwhile, it would be the one connection that the driver could not evict.
pub(crate) async fn read(connector: &Connector) -> Result<Facts, StoreError> {
    let (mut connection, name) = (connector.connect().await?, connector.to_string());
    let info = redis::cmd("INFO");
    let reply = tokio::time::timeout(CONNECT_TIMEOUT, info.query_async(&mut connection.client)).await;
    let info = reply.map_err(|_| timed_out(&name))?.map_err(|error| store_error(&name, &error))?;
    Ok(Facts { info, read_at: SystemTime::now() })
}

/// Warns once for each store if a server may evict our keys, or looks like a proxy.
pub(crate) async fn warn(connector: Arc<Connector>, options: Arc<Options>) {
    let server = connector.to_string();
    match read(&connector).await {
        Ok(facts) => {
            let Some(policy) = facts.evicts_by() else { return };
            options.setup_warning.call_once(|| {
                tracing::warn!(
                    %server,
                    policy,
                    "Redis may evict limiter keys, which resets their quotas early; set maxmemory-policy to noeviction"
                );
            });
        }
        // An ACL may keep INFO from us, and a server that is slow says nothing of its kind.
        Err(error) if matches!(error.kind(), StoreErrorKind::Auth | StoreErrorKind::Timeout) => {}
        Err(_) if options.is_sharded() => {}
        Err(error) => options.setup_warning.call_once(|| {
            tracing::warn!(
                %server,
                %error,
                "this endpoint does not answer INFO; if it is a proxy with shards behind it, such as twemproxy, \
                 counts are wrong until you set `sharded = true`"
            );
        }),
    }
}
