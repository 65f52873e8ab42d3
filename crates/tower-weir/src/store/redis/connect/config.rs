//! How users say where Redis is.

use std::{error::Error, fmt, path::PathBuf, sync::Arc};

use deadpool_redis::Pool;

use super::{
    login::{self, Credentials, Login, Provider},
    url,
};
use crate::model::{ConfigError, Diagnostic};

/// Where Redis is, and how to log in. A URL or a [`deadpool_redis::Pool`] converts into one.
///
/// ```
/// # use tower_weir::{Limiter, RedisConfig};
/// let redis = RedisConfig::url("redis://127.0.0.1:6379").username("weir").password("secret");
/// let limiter = Limiter::redis(redis)?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisConfig {
    pub(crate) location: Location,
    username: Option<String>,
    password: Option<String>,
    provider: Option<Provider>,
    pub(crate) sharded: bool,
    #[cfg(feature = "tls")]
    certificates: redis::TlsCertificates,
}

#[derive(Clone)]
pub(crate) enum Location {
    Url(String),
    Pool(Pool),
    #[cfg(feature = "cluster")]
    Cluster(Vec<String>),
    #[cfg(feature = "sentinel")]
    Sentinel {
        master: String,
        urls: Vec<String>,
    },
}

#[derive(Default)]
pub(crate) struct Logins {
    /// For the servers that hold the counters. A pool has none, as it logs in by itself.
    pub(crate) data: Option<Login>,
    /// For the servers that are asked where those are: a Cluster's first nodes, or the Sentinels.
    pub(crate) seeds: Vec<Login>,
    pub(crate) warnings: Vec<Diagnostic>,
}

impl RedisConfig {
    /// One server: `redis://user:password@host:6379/0`, `unix:///run/redis.sock`, or with the `tls`
    /// feature `rediss://host:6380`. The options `ssl`, `db`, `username`, `password` and `protocol` are read.
    ///
    /// If the server turns out to be a node of a Cluster, Weir follows that.
    pub fn url(url: impl Into<String>) -> Self {
        Self::new(Location::Url(url.into()))
    }

    /// The application's own pool, which holds its own credentials.
    ///
    /// A connection is checked out for each batch, which costs a round trip more than a URL does.
    pub fn pool(pool: Pool) -> Self {
        Self::new(Location::Pool(pool))
    }

    /// A Redis Cluster, found through any of these nodes. The first URL's credentials and scheme
    /// are used for the nodes that are discovered.
    #[cfg(feature = "cluster")]
    pub fn cluster(urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Location::Cluster(urls.into_iter().map(Into::into).collect()))
    }

    /// The primary that these Sentinels know as `master`.
    ///
    /// Credentials in the URLs are for the Sentinels; [`username`](Self::username) and
    /// [`password`](Self::password) are for the primary. The first URL's scheme and database number
    /// apply to the primary.
    #[cfg(feature = "sentinel")]
    pub fn sentinel(master: impl Into<String>, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Location::Sentinel {
            master: master.into(),
            urls: urls.into_iter().map(Into::into).collect(),
        })
    }

    /// The ACL user, in place of the one in the URL.
    #[must_use]
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.username = Some(username.into());
        self
    }

    /// The password, in place of the one in the URL. It needs no percent-encoding here.
    #[must_use]
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.password = Some(password.into());
        self
    }

    /// Reads the password from this file at each connect, so that it can be rotated.
    #[must_use]
    pub fn password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.provider = Some(login::from_file(path.into()));
        self
    }

    /// Asks for the credentials at each connect, as short-lived tokens need. If that fails, so does the
    /// attempt to connect, and Weir tries again as it does in any outage.
    ///
    /// ```
    /// # use tower_weir::{Credentials, RedisConfig};
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let redis = RedisConfig::url("redis://127.0.0.1:6379")
    ///     .credentials_async_fn(|| async { fetch_token().await.map(|token| Credentials::new("weir", token)) });
    /// ```
    #[must_use]
    pub fn credentials_async_fn<Fut, E>(
        mut self,
        credentials: impl Fn() -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        self.provider = Some(Arc::new(move || {
            let credentials = credentials();
            Box::pin(async { credentials.await.map_err(|error| error.into().to_string()) })
        }));
        self
    }

    /// Says that there are shards behind this one endpoint, so that different keys never share a script.
    ///
    /// Weir finds that out by itself from a server that answers CROSSSLOT, or does not answer INFO as Redis does. Set it
    /// for a proxy that does neither, and sends a whole script to the shard of its first key.
    #[must_use]
    pub fn sharded(mut self) -> Self {
        self.sharded = true;
        self
    }

    /// Trusts these PEM certificates in place of the system's roots.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn ca_pem(mut self, certificates: impl Into<Vec<u8>>) -> Self {
        self.certificates.root_cert = Some(certificates.into());
        self
    }

    /// Presents this PEM certificate chain and private key to the server.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn client_pem(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.certificates.client_tls =
            Some(redis::ClientTlsConfig { client_cert: chain.into(), client_key: key.into() });
        self
    }

    fn new(location: Location) -> Self {
        Self {
            location,
            username: None,
            password: None,
            provider: None,
            sharded: false,
            #[cfg(feature = "tls")]
            certificates: redis::TlsCertificates { client_tls: None, root_cert: None },
        }
    }

    /// Checks the settings, and works out how to log in to each server.
    pub(crate) fn logins(&self) -> Result<Logins, ConfigError> {
        let mut logins = Logins::default();
        let warnings = &mut logins.warnings;
        match &self.location {
            Location::Url(url) => logins.data = Some(self.with_credentials(self.server(url, warnings)?)?),
            Location::Pool(_) => self.check_for_pool()?,
            #[cfg(feature = "cluster")]
            Location::Cluster(urls) => {
                for url in urls {
                    logins.seeds.push(self.with_credentials(self.server(url, warnings)?)?);
                }
                logins.data = Some(first(&logins.seeds)?);
            }
            #[cfg(feature = "sentinel")]
            Location::Sentinel { urls, .. } => {
                let sentinels =
                    urls.iter().map(|url| self.server(url, warnings)).collect::<Result<Vec<_>, _>>()?;
                let model = first(&sentinels)?.info;
                let database = redis::RedisConnectionInfo::default().set_db(model.redis_settings().db());
                logins.data = Some(self.with_credentials(Login::new(model.set_redis_settings(database)))?);
                for Login { info, .. } in sentinels {
                    let without_database = info.redis_settings().clone().set_db(0);
                    logins.seeds.push(Login::new(info.set_redis_settings(without_database)));
                }
            }
        }
        Ok(logins)
    }

    /// Gives the error or the warnings that making a store would, without making one.
    #[cfg(feature = "toml")]
    pub(crate) fn check(&self) -> Result<Vec<Diagnostic>, ConfigError> {
        Ok(self.logins()?.warnings)
    }

    /// Whether the two name the same servers, whatever their credentials and certificates.
    #[cfg(feature = "toml")]
    pub(crate) fn has_same_servers(&self, other: &Self) -> bool {
        let servers = |config: &Self| {
            let logins = config.logins().unwrap_or_default();
            Vec::from_iter(logins.data.into_iter().chain(logins.seeds))
        };
        let ours = servers(self);
        let theirs = servers(other);
        ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|(one, other)| one.is_same_server(other))
    }

    /// `url` with these certificates, and with its own credentials.
    fn server(&self, url: &str, warnings: &mut Vec<Diagnostic>) -> Result<Login, ConfigError> {
        let login = Login::new(url::parse(url, warnings)?);
        #[cfg(feature = "tls")]
        if self.has_certificates() {
            return login.with_certificates(&self.certificates);
        }
        Ok(login)
    }

    fn with_credentials(&self, login: Login) -> Result<Login, ConfigError> {
        login.with_credentials(self.username.as_deref(), self.password.as_deref(), self.provider.clone())
    }

    fn check_for_pool(&self) -> Result<(), ConfigError> {
        if self.username.is_some()
            || self.password.is_some()
            || self.provider.is_some()
            || self.has_certificates()
        {
            return Err(ConfigError::new(
                "a pool makes its own connections; give it the credentials and certificates, or use a URL",
            ));
        }
        Ok(())
    }

    fn has_certificates(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.certificates.root_cert.is_some() || self.certificates.client_tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

#[cfg(any(feature = "cluster", feature = "sentinel"))]
fn first(logins: &[Login]) -> Result<Login, ConfigError> {
    let none =
        || ConfigError::new(r#"the list of URLs is empty; give at least one, such as "redis://host:6379""#);
    logins.first().cloned().ok_or_else(none)
}

/// Shows nothing, as any field may hold a password.
impl fmt::Debug for RedisConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConfig").finish_non_exhaustive()
    }
}

impl From<&str> for RedisConfig {
    fn from(url: &str) -> Self {
        Self::url(url)
    }
}

impl From<&String> for RedisConfig {
    fn from(url: &String) -> Self {
        Self::url(url)
    }
}

impl From<String> for RedisConfig {
    fn from(url: String) -> Self {
        Self::url(url)
    }
}

impl From<Pool> for RedisConfig {
    fn from(pool: Pool) -> Self {
        Self::pool(pool)
    }
}
