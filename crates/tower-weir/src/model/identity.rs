//! What makes two charges draw on the same counter.
//!
//! A counter belongs to one key under one [`Series`]. Its name in Redis and its id in this process are
//! both made from the series' text, so the two stores cannot disagree on what is shared.

use std::{fmt::Write, hash::Hasher};

use arrayvec::ArrayString;
use siphasher::sip128::{Hasher128, SipHasher13};

use super::{
    key::{self, Key},
    quota::Quota,
    random,
};

/// The version of the names. A change to what is stored under one needs a new tag, and a migration.
const FORMAT: &str = "v1";
/// A limit's name is stored as a hash if it is longer than this.
const LONGEST_NAME: usize = 64;
/// No key and no name has this.
const TENANT: &str = "|";

fn secret_hasher() -> SipHasher13 {
    let [first, second] = random::hash_key();
    SipHasher13::new_with_keys(first, second)
}

/// The counters of one limit, written as `<name>:<tag of the quota>`, such as `api:sw60000`. Those of one tenant of its
/// pools add `|<tenant>`.
#[derive(Clone)]
pub(crate) struct Series {
    text: ArrayString<{ LONGEST_NAME + 24 + key::LONGEST }>,
    name_length: usize,
    /// Has already hashed the text, so that a request only adds its key.
    hasher: SipHasher13,
}

/// Stands for a counter in this process's tables. It is a 128-bit hash under a secret that is new in
/// each process, so that nobody can aim at a collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CounterId(u64, u64);

impl Series {
    pub(crate) fn new(name: &str, quota: Quota) -> Self {
        Self::with_stored_name(&stored_name(name), quota)
    }

    /// The series of the same name for another quota.
    pub(crate) fn with_quota(&self, quota: Quota) -> Self {
        Self::with_stored_name(&self.text[..self.name_length], quota)
    }

    fn with_stored_name(name: &str, quota: Quota) -> Self {
        let mut text = ArrayString::new();
        // The longest name and the longest tag fit together.
        let _ = write!(text, "{name}:{}", quota.tag());
        let mut hasher = secret_hasher();
        hasher.write(text.as_bytes());
        Self { text, name_length: name.len(), hasher }
    }

    /// A per-instance limit has counters of its own, apart from those of a shared limit of its name.
    pub(crate) fn counter_id(&self, key: &Key, per_instance: bool) -> CounterId {
        CounterId::after(self.hasher, key, per_instance)
    }

    /// The id of the `pool`'s counter under the series [of a tenant](Self::of_tenant).
    pub(crate) fn tenant_id(&self, tenant: &Key, pool: &Key, per_instance: bool) -> CounterId {
        CounterId::after(self.tenant_hasher(tenant), pool, per_instance)
    }

    pub(crate) fn of_tenant(&self, tenant: &Key) -> Self {
        let mut series = Self { hasher: self.tenant_hasher(tenant), ..self.clone() };
        let _ = write!(series.text, "{TENANT}{tenant}");
        series
    }

    fn tenant_hasher(&self, tenant: &Key) -> SipHasher13 {
        let mut hasher = self.hasher;
        hasher.write(TENANT.as_bytes());
        hasher.write(tenant.as_str().as_bytes());
        hasher
    }

    /// Stands for the key under the limit's name, whatever its quota.
    pub(crate) fn id_by_name(&self, key: &Key) -> CounterId {
        let mut hasher = secret_hasher();
        for part in [self.stored_name(), "\0", key.as_str()] {
            hasher.write(part.as_bytes());
        }
        let hash = hasher.finish128();
        CounterId(hash.h1, hash.h2)
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// The limit's name, as keys have it.
    pub(crate) fn stored_name(&self) -> &str {
        &self.text[..self.name_length]
    }

    /// Appends `<prefix>:v1:{<key>}:<series>`. The braces keep all of a key's counters on one shard.
    pub(crate) fn write_redis_key(&self, out: &mut Vec<u8>, prefix: &str, key: &Key) {
        for part in [prefix, ":", FORMAT, ":{", key.as_str(), "}:", &self.text] {
            out.extend_from_slice(part.as_bytes());
        }
    }

    /// The name of a `tenant`'s counter beside its `pool`'s.
    pub(crate) fn write_tenant_key(&self, out: &mut Vec<u8>, prefix: &str, pool: &Key, tenant: &Key) {
        self.write_redis_key(out, prefix, pool);
        out.extend_from_slice(TENANT.as_bytes());
        out.extend_from_slice(tenant.as_str().as_bytes());
    }

    /// The name of a record of this `kind`, such as a history of credits, which belongs to the limit's name and not to one
    /// counter. It has no colon after its braces, so it is no counter's.
    pub(crate) fn write_record_key(&self, out: &mut Vec<u8>, prefix: &str, key: &Key, kind: &str) {
        for part in [prefix, ":", FORMAT, ":{", key.as_str(), "}:", kind, "=", self.stored_name()] {
            out.extend_from_slice(part.as_bytes());
        }
    }

    /// The same name with the `tag` that a billing period had in state format 1.
    pub(crate) fn write_old_redis_key(&self, out: &mut Vec<u8>, prefix: &str, key: &Key, tag: &str) {
        self.write_redis_key(out, prefix, key);
        out.truncate(out.len() - (self.text.len() - self.name_length - 1));
        out.extend_from_slice(tag.as_bytes());
    }
}

/// A limit's name, as keys have it.
pub(crate) fn stored_name(name: &str) -> String {
    let escaped = key::escape(name).to_string();
    if escaped.len() > LONGEST_NAME { format!("#{}", key::digest(name.as_bytes())) } else { escaped }
}

/// The id of the shared counter that has this `series` in Redis.
pub(crate) fn counter_id(series: &str, key: &Key) -> CounterId {
    let mut hasher = secret_hasher();
    hasher.write(series.as_bytes());
    CounterId::after(hasher, key, false)
}

/// The name of something other than a counter, in the Cluster slot of `key`. A counter's name has a colon in what
/// follows the braces, so none can be this.
pub(crate) fn redis_key_beside(prefix: &str, key: &Key, name: &str) -> String {
    format!("{}{key}}}:{}", redis_key_start(prefix), name.replace(':', "="))
}

/// What the name of every counter in Redis starts with.
pub(crate) fn redis_key_start(prefix: &str) -> String {
    format!("{prefix}:{FORMAT}:{{")
}

/// The key, the series and any tenant in what follows that start.
pub(crate) fn split_redis_key(rest: &str) -> Option<(Key, &str, Option<Key>)> {
    let (key, series) = rest.split_once("}:")?;
    let (series, tenant) =
        series.split_once(TENANT).map_or((series, None), |(series, tenant)| (series, Some(tenant)));
    Some((Key::from_stored(key).ok()?, series, tenant.map(Key::from_stored).transpose().ok()?))
}

impl CounterId {
    pub(crate) const FIRST: Self = Self(0, 0);

    #[inline]
    fn after(mut series: SipHasher13, key: &Key, per_instance: bool) -> Self {
        // Neither byte occurs in the text, so this also marks where the key starts.
        series.write_u8(per_instance.into());
        series.write(key.as_str().as_bytes());
        let hash = series.finish128();
        Self(hash.h1, hash.h2)
    }

    /// Which of `shards` tables holds this counter.
    #[inline]
    pub(crate) fn shard(self, shards: usize) -> usize {
        // This scales the hash to the range, which takes far less time than a division.
        ((u128::from(self.0) * shards as u128) >> u64::BITS) as usize
    }

    /// Its hash within its shard, which is independent of the choice of the shard.
    #[inline]
    pub(crate) fn table_hash(self) -> u64 {
        self.1
    }
}
