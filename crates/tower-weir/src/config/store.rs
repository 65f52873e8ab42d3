//! The `[store]` section.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;

use super::document::{Field, Table, read_file};
use crate::{
    limiter::{Limiter, LimiterBuilder},
    model::{Clock, ConfigError, Diagnostic, FailurePolicy, Place, quota, words},
    store::redis::RedisConfig,
};

const KEYS: [&str; 18] = [
    "url",
    "cluster",
    "sentinel",
    "username",
    "password",
    "password_file",
    "sharded",
    "ca_file",
    "cert_file",
    "key_file",
    "prefix",
    "timeout",
    "on_failure",
    "instances",
    "max_memory",
    "clock",
    "overrides",
    "activity",
];

/// Plain values, so that two files can be compared.
#[derive(Clone, Default)]
pub(crate) struct Store {
    servers: Option<Servers>,
    username: Option<String>,
    password: Option<String>,
    password_file: Option<PathBuf>,
    sharded: bool,
    ca: Option<Vec<u8>>,
    client: Option<(Vec<u8>, Vec<u8>)>,
    prefix: Option<String>,
    timeout: Option<Duration>,
    on_failure: Option<FailurePolicy>,
    instances: Option<u32>,
    max_memory: Option<usize>,
    system_clock: bool,
    without_overrides: bool,
    without_activity: bool,
}

#[derive(Clone, PartialEq)]
enum Servers {
    Url(String),
    Cluster(Vec<String>),
    Sentinel(String, Vec<String>),
}

impl Store {
    /// Adds the likely mistakes in the section to `diagnostics`.
    pub(super) fn read(
        top: &Table<'_>,
        folder: &Path,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Self, ConfigError> {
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
        if table.get("password").is_some() && table.get("password_file").is_some() {
            return Err(table.field.error("give only one of password and password_file"));
        }
        // It is read again at each connect. Reading it now finds a wrong path at once.
        table.read("password_file", file)?;
        let (servers, servers_field) = servers(&table)?.unzip();
        let clock = |field: Field<'_>| {
            field.with(|text| words::choose("clock", text, &[("redis", false), ("system", true)]))
        };
        let store = Self {
            servers,
            username: table.read("username", Field::text)?,
            password: table.read("password", Field::text)?,
            password_file: table.read("password_file", Field::text)?.map(|path| folder.join(path)),
            sharded: table.read("sharded", Field::flag)?.unwrap_or(false),
            ca: table.read("ca_file", file)?,
            client,
            prefix: table.read("prefix", |field| checked(field, field.text()?, LimiterBuilder::prefix))?,
            timeout: table.read("timeout", |field| {
                checked(field, field.with(quota::duration)?, LimiterBuilder::timeout)
            })?,
            on_failure: table.read("on_failure", Field::parsed)?,
            instances: table
                .read("instances", |field| checked(field, field.number()?, LimiterBuilder::instances))?,
            max_memory: table.read("max_memory", |field| field.with(memory))?,
            without_overrides: table.read("overrides", Field::flag)? == Some(false),
            without_activity: table.read("activity", Field::flag)? == Some(false),
            system_clock: table.read("clock", clock)?.unwrap_or(false),
        };
        // Counting in memory by accident would multiply every quota by the number of instances.
        let Some(servers_field) = servers_field else {
            return Err(table
                .field
                .error("no Redis is named; add `url`, or remove [store] to count in memory"));
        };
        if let Some(redis) = servers_field.check(store.redis())? {
            for mut diagnostic in servers_field.check(redis.check())? {
                diagnostic.place = Place::Line(servers_field.location());
                diagnostics.push(diagnostic);
            }
        }
        Ok(store)
    }

    pub(crate) fn uses_redis(&self) -> bool {
        self.servers.is_some()
    }

    pub(crate) fn limiter(
        &self,
        mut builder: LimiterBuilder,
        least_timeout: Option<Duration>,
    ) -> Result<Limiter, ConfigError> {
        if let Some(prefix) = &self.prefix {
            builder = builder.prefix(prefix);
        }
        if let Some(timeout) = self.timeout.max(least_timeout) {
            builder = builder.timeout(timeout);
        }
        if let Some(policy) = self.on_failure {
            builder = builder.on_failure(policy);
        }
        if let Some(instances) = self.instances {
            builder = builder.instances(instances);
        }
        if let Some(bytes) = self.max_memory {
            builder = builder.max_memory(bytes);
        }
        if self.without_overrides {
            builder = builder.without_live_overrides();
        }
        if self.without_activity {
            builder = builder.without_activity();
        }
        if self.system_clock {
            builder = builder.clock(Clock::system());
        }
        match self.redis()? {
            Some(redis) => builder.redis(redis),
            None => Ok(builder.in_memory()),
        }
    }

    /// Whether the two differ in nothing but their credentials and certificates.
    pub(crate) fn is_same_but_for_logins(&self, other: &Self) -> bool {
        let rest = |store: &Self| {
            let master = match &store.servers {
                Some(Servers::Sentinel(master, _)) => Some(master.clone()),
                _ => None,
            };
            (
                master,
                store.sharded,
                store.prefix.clone(),
                store.timeout,
                store.on_failure,
                store.instances,
                store.max_memory,
                store.system_clock,
                store.without_overrides,
                store.without_activity,
            )
        };
        let same_servers = match (self.redis(), other.redis()) {
            (Ok(Some(ours)), Ok(Some(theirs))) => ours.has_same_servers(&theirs),
            _ => self.servers == other.servers,
        };
        same_servers && rest(self) == rest(other)
    }

    pub(super) fn uses_system_clock(&self) -> bool {
        self.system_clock
    }

    pub(super) fn redis(&self) -> Result<Option<RedisConfig>, ConfigError> {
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
        if let Some(path) = &self.password_file {
            redis = redis.password_file(path);
        }
        if self.sharded {
            redis = redis.sharded();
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

fn memory(text: &str) -> Result<usize, ConfigError> {
    let size = text
        .trim()
        .parse::<ByteSize>()
        .ok()
        .filter(|size| (ByteSize::mib(16)..=ByteSize::gib(64)).contains(size));
    let bytes = size.and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.ok_or_else(|| {
        ConfigError::invalid("size", text, r#"write from "16 MiB" to "64 GiB", with the unit"#)
    })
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
        (None, Some(urls), None) => (Servers::Cluster(urls.urls()?), urls),
        (None, None, Some(field)) => {
            let sentinel = field.table(&["master", "urls"])?;
            let master = sentinel.name("master", r#""main""#)?;
            let urls = sentinel.require("urls", r#"["redis://host:26379"]"#)?.urls()?;
            (Servers::Sentinel(master, urls), field)
        }
        _ => return Err(table.field.error("give only one of url, cluster and sentinel")),
    }))
}
