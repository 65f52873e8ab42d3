//! The `[store]` section.

use std::{path::Path, time::Duration};

use super::{
    document::{Field, Table},
    parse_duration,
};
use crate::{
    clock::Clock,
    error::ConfigError,
    limit::FailurePolicy,
    limiter::{Limiter, LimiterBuilder},
    store::redis::RedisConfig,
    words,
};

const KEYS: [&str; 13] = [
    "url",
    "cluster",
    "sentinel",
    "username",
    "password",
    "ca_file",
    "cert_file",
    "key_file",
    "prefix",
    "timeout",
    "on_failure",
    "instances",
    "clock",
];

/// Plain values, so that two files can be compared.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Store {
    target: Option<Target>,
    username: Option<String>,
    password: Option<String>,
    ca: Option<Vec<u8>>,
    client: Option<(Vec<u8>, Vec<u8>)>,
    prefix: Option<String>,
    timeout: Option<Duration>,
    on_failure: Option<FailurePolicy>,
    instances: Option<u32>,
    system_clock: bool,
}

#[derive(Clone, PartialEq)]
enum Target {
    Url(String),
    Cluster(Vec<String>),
    Sentinel(String, Vec<String>),
}

impl Store {
    pub(super) fn read(top: &Table<'_>, folder: &Path) -> Result<Self, ConfigError> {
        let Some(table) = top.read("store", |field| field.table(&KEYS))? else { return Ok(Self::default()) };
        let file = |field: Field<'_>| {
            let path = folder.join(field.text()?);
            super::read(&path)
                .map_err(|error| field.error(format!("cannot read {}: {error}", path.display())))
        };
        let client = match (table.read("cert_file", file)?, table.read("key_file", file)?) {
            (Some(chain), Some(key)) => Some((chain, key)),
            (None, None) => None,
            _ => return Err(table.field.error("give both cert_file and key_file, or neither")),
        };
        let (target, target_field) = target(&table)?.unzip();
        let clock = |field: Field<'_>| {
            field.with(|text| words::choose("clock", text, &[("redis", false), ("system", true)]))
        };
        let store = Self {
            target,
            username: table.read("username", Field::text)?,
            password: table.read("password", Field::text)?,
            ca: table.read("ca_file", file)?,
            client,
            prefix: table.read("prefix", |field| checked(field, field.text()?, LimiterBuilder::prefix))?,
            timeout: table.read("timeout", |field| {
                checked(field, field.with(parse_duration)?, LimiterBuilder::timeout)
            })?,
            on_failure: table.read("on_failure", Field::parsed)?,
            instances: table
                .read("instances", |field| checked(field, field.number()?, LimiterBuilder::instances))?,
            system_clock: table.read("clock", clock)?.unwrap_or(false),
        };
        // Counting in memory by accident would multiply every quota by the number of instances.
        let Some(target_field) = target_field else {
            return Err(table
                .field
                .error("no Redis is named; add `url`, or remove [store] to count in memory"));
        };
        target_field
            .check(store.redis().and_then(|redis| redis.as_ref().map_or(Ok(()), RedisConfig::check)))?;
        Ok(store)
    }

    pub(super) fn uses_redis(&self) -> bool {
        self.target.is_some()
    }

    pub(super) fn limiter(&self) -> Result<Limiter, ConfigError> {
        let mut builder = Limiter::builder();
        builder = self.prefix.iter().fold(builder, LimiterBuilder::prefix);
        builder = self.timeout.into_iter().fold(builder, LimiterBuilder::timeout);
        builder = self.on_failure.into_iter().fold(builder, LimiterBuilder::on_failure);
        builder = self.instances.into_iter().fold(builder, LimiterBuilder::instances);
        if self.system_clock {
            builder = builder.clock(Clock::system());
        }
        match self.redis()? {
            Some(redis) => builder.redis(redis),
            None => Ok(builder.in_memory()),
        }
    }

    fn redis(&self) -> Result<Option<RedisConfig>, ConfigError> {
        let mut redis = match &self.target {
            None => return Ok(None),
            Some(Target::Url(url)) => RedisConfig::url(url),
            #[cfg(feature = "cluster")]
            Some(Target::Cluster(urls)) => RedisConfig::cluster(urls),
            #[cfg(not(feature = "cluster"))]
            Some(Target::Cluster(_)) => return Err(needs("cluster")),
            #[cfg(feature = "sentinel")]
            Some(Target::Sentinel(master, urls)) => RedisConfig::sentinel(master, urls),
            #[cfg(not(feature = "sentinel"))]
            Some(Target::Sentinel(..)) => return Err(needs("sentinel")),
        };
        redis = self.username.iter().fold(redis, RedisConfig::username);
        redis = self.password.iter().fold(redis, RedisConfig::password);
        #[cfg(feature = "tls")]
        {
            redis = self.ca.iter().cloned().fold(redis, RedisConfig::ca_pem);
            redis =
                self.client.iter().cloned().fold(redis, |redis, (chain, key)| redis.client_pem(chain, key));
        }
        #[cfg(not(feature = "tls"))]
        if self.ca.is_some() || self.client.is_some() {
            return Err(needs("tls"));
        }
        Ok(Some(redis))
    }
}

#[cfg(not(all(feature = "cluster", feature = "sentinel", feature = "tls")))]
fn needs(feature: &str) -> ConfigError {
    ConfigError::new(format!("this needs tower-weir's `{feature}` feature; enable it in Cargo.toml"))
}

/// Has the builder judge one `value` alone, so that an error gets that value's line.
fn checked<T: Clone>(
    field: Field<'_>,
    value: T,
    set: fn(LimiterBuilder, T) -> LimiterBuilder,
) -> Result<T, ConfigError> {
    field.check(set(Limiter::builder(), value.clone()).check()).map(|()| value)
}

fn target<'a>(table: &Table<'a>) -> Result<Option<(Target, Field<'a>)>, ConfigError> {
    Ok(Some(match (table.get("url"), table.get("cluster"), table.get("sentinel")) {
        (None, None, None) => return Ok(None),
        (Some(url), None, None) => (Target::Url(url.text()?), url),
        (None, Some(urls), None) => (Target::Cluster(urls.list(Field::text)?), urls),
        (None, None, Some(field)) => {
            let sentinel = field.table(&["master", "urls"])?;
            let master = sentinel.name("master", r#""main""#)?;
            let urls = sentinel.require("urls", r#"["redis://host:26379"]"#)?.list(Field::text)?;
            (Target::Sentinel(master, urls), field)
        }
        _ => return Err(table.field.error("give only one of url, cluster and sentinel")),
    }))
}
