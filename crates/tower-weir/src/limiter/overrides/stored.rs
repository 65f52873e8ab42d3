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
/// A value starts with this if it has a stamp. The scripts look for the same text.
const STAMP: &str = r#"{"at_ms":"#;
/// Another operator may have set the field again since it was read.
const DELETE_IF_UNCHANGED: &str =
    "if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end";

/// So many fields are put back in one call.
const PAGE: usize = 500;

/// The hash's fields as they are stored, without the version.
pub(super) type Fields = BTreeMap<String, String>;

pub(super) struct Stored {
    name: String,
    /// Whether the hash existed at the last poll.
    pub(super) exists: bool,
    /// What the snapshot was made from.
    pub(super) known: Fields,
    /// Whether some of those were lost, and could not be put back.
    pub(super) has_unsaved: bool,
}

impl Stored {
    pub(super) fn new(store: &RedisStore) -> Self {
        Self { name: hash_name(store.prefix()), exists: false, known: Fields::new(), has_unsaved: false }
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

    /// The version and the fields.
    pub(super) async fn read(&self, store: &RedisStore) -> Result<(Option<String>, Fields), StoreError> {
        let mut fields: Fields = self.query(store, cmd("HGETALL").arg(&self.name)).await?;
        Ok((fields.remove(VERSION), fields))
    }

    /// `now` is the time to stamp it with, unless that is Redis's.
    pub(super) async fn write(
        &self,
        store: &RedisStore,
        one: &Entry,
        now: Option<u64>,
    ) -> Result<(), StoreError> {
        let [field, value] = encode(one);
        let mut command = cmd("EVAL");
        command.arg(weir_lua::SET_OVERRIDE).arg(1).arg(&self.name).arg(now.map_or(-1, |now| now as i64));
        command.arg(self.known.get(&field).and_then(|value| stamp(value)).unwrap_or(0));
        self.query(store, command.arg(new_version()).arg(field).arg(value)).await
    }

    /// Sets those of the `fields` that Redis lacks, or has with an earlier stamp.
    pub(super) async fn put_back(&self, store: &RedisStore, fields: &Fields) -> Result<(), StoreError> {
        for page in Vec::from_iter(fields).chunks(PAGE) {
            let mut command = cmd("EVAL");
            command.arg(weir_lua::RESTORE_OVERRIDES).arg(1).arg(&self.name).arg(new_version()).arg(page);
            self.query::<()>(store, &command).await?;
        }
        Ok(())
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
pub(crate) struct VersionPoll {
    known: Option<String>,
    /// How often Redis had been seen to lose data when it was asked.
    pub(super) losses: u64,
}

impl VersionPoll {
    pub(super) fn start(prefix: &str, known: Option<String>, losses: u64, commands: &mut Vec<Cmd>) -> Self {
        commands.push(match known {
            Some(_) => cmd("HGET").arg(hash_name(prefix)).arg(VERSION).take(),
            None => cmd("EXISTS").arg(hash_name(prefix)).take(),
        });
        Self { known, losses }
    }

    pub(super) fn is_confirmed_by(&self, replies: &mut Replies) -> bool {
        match &self.known {
            Some(known) => replies.take::<String>().as_ref() == Some(known),
            None => replies.take() == Some(false),
        }
    }
}

fn hash_name(prefix: &str) -> String {
    identity::redis_key_beside(prefix, &Key::global(), "overrides")
}

fn new_version() -> String {
    format!("{:032x}", fastrand::u128(..))
}

pub(super) fn to_snapshot(version: Option<String>, fields: &Fields) -> Snapshot {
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
    Snapshot::new(version, fields.iter().filter_map(read))
}

/// When a field was set, by Redis's clock. State format 2 had no stamps.
pub(super) fn stamp(value: &str) -> Option<u64> {
    value.strip_prefix(STAMP)?.split_once(',')?.0.parse().ok()
}

/// The entry's field, and its value with this `stamp`.
pub(super) fn encode_stamped(entry: &Entry, stamp: u64) -> (String, String) {
    let [field, value] = encode(entry);
    (field, value.replacen('{', &format!("{STAMP}{stamp},"), 1))
}

fn encode(entry: &Entry) -> [String; 2] {
    let (field, value) = match entry {
        Entry::Quota(Override { limit, key, quota, ends_ms, beneath }) => {
            let top = json!({ "ends_ms": ends_ms, "quota": quota.to_string() });
            // Instances of state format 2 see only the permanent override, so they never delete it as ended.
            let pair =
                beneath.map(|beneath| json!({ "ends_ms": null, "quota": beneath.to_string(), "timed": top }));
            (format!("{key} {limit}"), pair.unwrap_or(top))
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

pub(super) fn decode(field: &str, value: &str) -> Option<Entry> {
    let (key, limit) = field.strip_prefix(BLOCK).unwrap_or(field).split_once(' ')?;
    let key = Key::from_stored(key).ok()?;
    let limit = limit.to_owned();
    let value = value.parse::<Value>().ok()?;
    let top = value.get("timed").unwrap_or(&value);
    let ends_ms = top.get("ends_ms")?.as_u64().map(|ms| ms.min(LATEST_MS));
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
        let quota = |value: &Value| value.get("quota2").or(value.get("quota"))?.as_str()?.parse().ok();
        let beneath = value.get("timed").and_then(|_| quota(&value));
        Entry::Quota(Override { limit, key, quota: quota(top)?, ends_ms, beneath })
    })
}
