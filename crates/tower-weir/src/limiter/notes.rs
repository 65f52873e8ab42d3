//! Short texts that gateways leave in Redis for each other and for the commands. A limiter in memory keeps none.

use redis::cmd;

use super::handle::Limiter;
use crate::model::{DAY_MS, Key, Limit, OnceId, StoreError, identity};

/// A note lasts as long as a billing period's history.
const LIFETIME_MS: u64 = 400 * DAY_MS;

impl Limiter {
    pub(crate) async fn read_note(
        &self,
        kind: &str,
        limit: &Limit,
        key: &Key,
    ) -> Result<Option<String>, StoreError> {
        let Some(store) = self.redis_store() else { return Ok(None) };
        let [note]: [Option<String>; 1] =
            store.query(key, cmd("MGET").arg(name(store.prefix(), kind, limit, key))).await?;
        Ok(note)
    }

    /// Whether Redis remembers a record with this `id`, or a refund with it.
    pub(crate) async fn knows_id(
        &self,
        limit: &Limit,
        key: &Key,
        id: &str,
        is_refund: bool,
    ) -> Result<bool, StoreError> {
        let Some(store) = self.redis_store() else { return Ok(false) };
        let name = identity::redis_key_beside(store.prefix(), key, &OnceId::new(id).name(limit, is_refund));
        store.query(key, cmd("EXISTS").arg(name)).await
    }

    pub(crate) async fn write_note(
        &self,
        kind: &str,
        limit: &Limit,
        key: &Key,
        text: &str,
    ) -> Result<(), StoreError> {
        let Some(store) = self.redis_store() else { return Ok(()) };
        let name = name(store.prefix(), kind, limit, key);
        store.query(key, cmd("SET").arg(name).arg(text).arg("PX").arg(LIFETIME_MS)).await
    }
}

fn name(prefix: &str, kind: &str, limit: &Limit, key: &Key) -> String {
    identity::redis_key_beside(prefix, key, &format!("{kind}={}", limit.series().stored_name()))
}
