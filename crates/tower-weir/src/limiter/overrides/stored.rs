//! The overrides in Redis: one hash, with a field for each and one for the version.

use std::collections::BTreeMap;

use redis::{Cmd, cmd};
use serde_json::{Value, json};

use super::snapshot::{Entry, NamedBlock, Override, Snapshot};
use crate::{
    model::{Key, LATEST_MS, Quota, StoreError, StoreErrorKind, identity},
    store::redis::{RedisStore, Replies},
};

const VERSION: &str = "version";
/// No key starts with this text, so a block's field cannot clash with an override's.
const BLOCK: &str = "block ";
/// Another operator may have set the field again since it was read.
const DELETE_IF_UNCHANGED: &str =
    "if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end";

/// Another instance may have put the field back already, and an operator may have changed it since.
const SET_IF_MISSING: &str =
    "if not redis.call('HGET', KEYS[1], ARGV[1]) then redis.call('HSET', KEYS[1], unpack(ARGV)) end";

pub(super) struct Stored {
    name: String,
    /// Whether the hash existed at the last poll.
    pub(super) exists: bool,
}

impl Stored {
    pub(super) fn new(store: &RedisStore) -> Self {
        Self { name: hash_name(store.prefix()), exists: false }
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
        let mut fields: BTreeMap<String, String> = self.query(store, cmd("HGETALL").arg(&self.name)).await?;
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

    pub(super) async fn write(&self, store: &RedisStore, one: &Entry) -> Result<(), StoreError> {
        self.query(store, cmd("HSET").arg(&self.name).arg(&encode(one)).arg(&new_version())).await
    }

    pub(super) async fn put_back(&self, store: &RedisStore, one: &Entry) -> Result<(), StoreError> {
        let fields = [encode(one), new_version()].concat();
        self.query(store, cmd("EVAL").arg(SET_IF_MISSING).arg(1).arg(&self.name).arg(fields)).await
    }

    /// Deletes the entry's field, if what it holds now is no longer needed.
    pub(super) async fn forget(&self, store: &RedisStore, one: &Entry, now: u64) -> Result<(), StoreError> {
        let [field, _] = encode(one);
        let value: Option<String> = self.query(store, cmd("HGET").arg(&self.name).arg(&field)).await?;
        let is_forgotten =
            |value: &String| decode(&field, value).is_some_and(|entry| entry.is_forgotten(now));
        let Some(value) = value.filter(is_forgotten) else { return Ok(()) };
        self.query(store, cmd("EVAL").arg(DELETE_IF_UNCHANGED).arg(1).arg(&self.name).arg(field).arg(value))
            .await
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

/// A cheap question in a pipeline: is the stored version still the known one?
pub(crate) struct VersionPoll(Option<String>);

impl VersionPoll {
    pub(super) fn start(prefix: &str, known: Option<String>, commands: &mut Vec<Cmd>) -> Self {
        commands.push(match known {
            Some(_) => cmd("HGET").arg(hash_name(prefix)).arg(VERSION).take(),
            None => cmd("EXISTS").arg(hash_name(prefix)).take(),
        });
        Self(known)
    }

    pub(crate) fn is_confirmed_by(&self, replies: &mut Replies) -> bool {
        match &self.0 {
            Some(known) => replies.take::<String>().as_ref() == Some(known),
            None => replies.take() == Some(false),
        }
    }
}

fn hash_name(prefix: &str) -> String {
    identity::redis_key_beside(prefix, &Key::global(), "overrides")
}

fn new_version() -> [String; 2] {
    [VERSION.to_owned(), format!("{:032x}", fastrand::u128(..))]
}

fn encode(entry: &Entry) -> [String; 2] {
    let (field, value) = match entry {
        Entry::Quota(Override { limit, key, quota, ends_ms }) => {
            (format!("{key} {limit}"), json!({ "ends_ms": ends_ms, "quota": quota.to_string() }))
        }
        Entry::Block(NamedBlock { limit, key, ends_ms, is_lifted, counters }) => {
            let counters = Vec::from_iter(counters.iter().map(Quota::to_string));
            (
                format!("{BLOCK}{key} {limit}"),
                json!({ "counters": counters, "ends_ms": ends_ms, "lifted": is_lifted }),
            )
        }
    };
    [field, value.to_string()]
}

fn decode(field: &str, value: &str) -> Option<Entry> {
    let (key, limit) = field.strip_prefix(BLOCK).unwrap_or(field).split_once(' ')?;
    let key = Key::from_stored(key).ok()?;
    let limit = limit.to_owned();
    let value = value.parse::<Value>().ok()?;
    let ends_ms = value.get("ends_ms")?.as_u64().map(|ms| ms.min(LATEST_MS));
    Some(if field.starts_with(BLOCK) {
        let counters = value
            .get("counters")?
            .as_array()?
            .iter()
            .filter_map(|quota| quota.as_str()?.parse().ok())
            .collect();
        Entry::Block(NamedBlock {
            limit,
            key,
            counters,
            ends_ms: ends_ms?,
            is_lifted: value.get("lifted")?.as_bool()?,
        })
    } else {
        // Where state format 2 wrote `quota2`, that is the quota as the operator gave it.
        let quota = value.get("quota2").or(value.get("quota"))?.as_str()?.parse().ok()?;
        Entry::Quota(Override { limit, key, quota, ends_ms })
    })
}
