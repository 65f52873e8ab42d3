//! The `[store]` section.

use std::{path::Path, time::Duration};

use super::document::{Field, Table, read_file};
use crate::{
    clock::Clock,
    error::ConfigError,
    limit::FailurePolicy,
    limiter::{Limiter, LimiterBuilder},
    quota,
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
    servers: Option<Servers>,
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
enum Servers {
    Url(String),
    Cluster(Vec<String>),
    Sentinel(String, Vec<String>),
}

impl Store {
    pub(super) fn read(top: &Table<'_>, folder: &Path) -> Result<Self, ConfigError> {
        let Some(table) = top.read("store", |field| field.table(&KEYS))? else { return Ok(Self::default()) };
        let file = |field: Field<'_>| {
            let path = folder.join(field.text()?);
            read_file(&path).map_err(|error| field.error(format!("cannot read {}: {error}", path.display())))
        };
        let client = match (table.read("cert_file", file)?, table.read("key_file", file)?) {
            (Some(chain), Some(key)) => Some((chain, key)),
            (None, None) => None,
            _ => return Err(table.field.error("give both cert_file and key_file, or neither")),
        };
        let (servers, servers_field) = servers(&table)?.unzip();
        let clock = |field: Field<'_>| {
            field.with(|text| words::choose("clock", text, &[("redis", false), ("system", true)]))
        };
        let store = Self {
            servers,
            username: table.read("username", Field::text)?,
            password: table.read("password", Field::text)?,
            ca: table.read("ca_file", file)?,
            client,
            prefix: table.read("prefix", |field| checked(field, field.text()?, LimiterBuilder::prefix))?,
            timeout: table.read("timeout", |field| {
                checked(field, field.with(quota::duration)?, LimiterBuilder::timeout)
            })?,
            on_failure: table.read("on_failure", Field::parsed)?,
            instances: table
                .read("instances", |field| checked(field, field.number()?, LimiterBuilder::instances))?,
            system_clock: table.read("clock", clock)?.unwrap_or(false),
        };
        // Counting in memory by accident would multiply every quota by the number of instances.
        let Some(servers_field) = servers_field else {
            return Err(table
                .field
                .error("no Redis is named; add `url`, or remove [store] to count in memory"));
        };
        if let Some(redis) = servers_field.check(store.redis())? {
            servers_field.check(redis.check())?;
        }
        Ok(store)
    }

    pub(super) fn uses_redis(&self) -> bool {
        self.servers.is_some()
    }

    pub(super) fn limiter(&self) -> Result<Limiter, ConfigError> {
        let mut builder = Limiter::builder();
        if let Some(prefix) = &self.prefix {
            builder = builder.prefix(prefix);
        }
        if let Some(timeout) = self.timeout {
            builder = builder.timeout(timeout);
        }
        if let Some(policy) = self.on_failure {
            builder = builder.on_failure(policy);
        }
        if let Some(instances) = self.instances {
            builder = builder.instances(instances);
        }
        if self.system_clock {
            builder = builder.clock(Clock::system());
        }
        match self.redis()? {
            Some(redis) => builder.redis(redis),
            None => Ok(builder.in_memory()),
        }
    }

    fn redis(&self) -> Result<Option<RedisConfig>, ConfigError> {
        let mut redis = match &self.servers {
            None => return Ok(None),
            Some(Servers::Url(url)) => RedisConfig::url(url),
            #[cfg(feature = "cluster")]
            Some(Servers::Cluster(urls)) => RedisConfig::cluster(urls),
            #[cfg(not(feature = "cluster"))]
            Some(Servers::Cluster(_)) => return Err(needs("cluster")),
            #[cfg(feature = "sentinel")]
            Some(Servers::Sentinel(master, urls)) => RedisConfig::sentinel(master, urls),
            #[cfg(not(feature = "sentinel"))]
            Some(Servers::Sentinel(..)) => return Err(needs("sentinel")),
        };
        if let Some(username) = &self.username {
            redis = redis.username(username);
        }
        if let Some(password) = &self.password {
            redis = redis.password(password);
        }
        #[cfg(feature = "tls")]
        if let Some(ca) = &self.ca {
            redis = redis.ca_pem(ca.clone());
        }
        #[cfg(feature = "tls")]
        if let Some((chain, key)) = &self.client {
            redis = redis.client_pem(chain.clone(), key.clone());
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

fn servers<'a>(table: &Table<'a>) -> Result<Option<(Servers, Field<'a>)>, ConfigError> {
    Ok(Some(match (table.get("url"), table.get("cluster"), table.get("sentinel")) {
        (None, None, None) => return Ok(None),
        (Some(url), None, None) => (Servers::Url(url.text()?), url),
        (None, Some(urls), None) => (Servers::Cluster(urls.list(Field::text)?), urls),
        (None, None, Some(field)) => {
            let sentinel = field.table(&["master", "urls"])?;
            let master = sentinel.name("master", r#""main""#)?;
            let urls = sentinel.require("urls", r#"["redis://host:26379"]"#)?.list(Field::text)?;
            (Servers::Sentinel(master, urls), field)
        }
        _ => return Err(table.field.error("give only one of url, cluster and sentinel")),
    }))
}
