//! The overrides in Redis: one hash, with a field for each and one for the version.

use std::collections::HashMap;

use redis::{Cmd, cmd};
use serde_json::{Value, json};

use super::snapshot::{Override, Snapshot};
use crate::{
    model::{Key, LATEST_MS, StoreError, StoreErrorKind, identity},
    store::redis::RedisStore,
};

const VERSION: &str = "version";
/// Another operator may have set the field again since it was read.
const DELETE_IF_UNCHANGED: &str =
    "if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end";

pub(super) struct Stored {
    name: String,
    /// Whether the hash was there at the last look.
    pub(super) exists: bool,
}

impl Stored {
    pub(super) fn new(store: &RedisStore) -> Self {
        Self { name: identity::redis_key_beside(store.prefix(), &Key::global(), "overrides"), exists: false }
    }

    /// Until there is a hash this asks only whether there is one, which the minimal ACL allows.
    pub(super) async fn version(&mut self, store: &RedisStore) -> Result<Option<String>, StoreError> {
        if !self.exists {
            self.exists = store.query(&Key::global(), cmd("EXISTS").arg(&self.name)).await?;
            if !self.exists {
                return Ok(None);
            }
        }
        let version: Result<Option<String>, _> =
            self.query(store, cmd("HGET").arg(&self.name).arg(VERSION)).await;
        if version.as_ref().is_ok_and(Option::is_none) {
            self.exists = false;
        } else if version.as_ref().is_err_and(|error| error.kind() == StoreErrorKind::Auth) {
            // Deleting the hash ends the complaints of an instance that may not read it.
            self.exists = store.query(&Key::global(), cmd("EXISTS").arg(&self.name)).await?;
        }
        version
    }

    pub(super) async fn read(&self, store: &RedisStore) -> Result<Snapshot, StoreError> {
        let mut fields: HashMap<String, String> = self.query(store, cmd("HGETALL").arg(&self.name)).await?;
        let version = fields.remove(VERSION);
        let read = |(field, value): (&String, &String)| {
            let one = decode(field, value);
            if one.is_none() {
                tracing::warn!(
                    ?field,
                    ?value,
                    "ignoring a live override that this build cannot read; does it lack a feature?"
                );
            }
            one
        };
        Ok(Snapshot::new(version, fields.iter().filter_map(read)))
    }

    pub(super) async fn write(&self, store: &RedisStore, one: &Override) -> Result<(), StoreError> {
        let version = format!("{:032x}", fastrand::u128(..));
        self.query(store, cmd("HSET").arg(&self.name).arg(&encode(one)).arg(VERSION).arg(version)).await
    }

    pub(super) async fn forget(&self, store: &RedisStore, one: &Override) -> Result<(), StoreError> {
        self.query(store, cmd("EVAL").arg(DELETE_IF_UNCHANGED).arg(1).arg(&self.name).arg(&encode(one))).await
    }

    async fn query<T: redis::FromRedisValue>(
        &self,
        store: &RedisStore,
        command: &Cmd,
    ) -> Result<T, StoreError> {
        let result = store.query(&Key::global(), command).await;
        result.map_err(|error| error.needing("live overrides need +hget +hgetall +hset +hdel"))
    }
}

fn encode(one: &Override) -> [String; 2] {
    [
        format!("{} {}", one.key, one.limit),
        json!({ "ends_ms": one.ends_ms, "quota": format!("{:#}", one.quota) }).to_string(),
    ]
}

fn decode(field: &str, value: &str) -> Option<Override> {
    let ((key, limit), value) = (field.split_once(' ')?, serde_json::from_str::<Value>(value).ok()?);
    let (quota, ends_ms) = (value.get("quota")?.as_str()?.parse().ok()?, value.get("ends_ms")?.as_u64());
    Some(Override {
        limit: limit.to_owned(),
        key: Key::from_stored(key).ok()?,
        quota,
        ends_ms: ends_ms.map(|ms| ms.min(LATEST_MS)),
    })
}
