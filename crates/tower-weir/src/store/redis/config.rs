//! How users say where Redis is.

use std::fmt;

use deadpool_redis::Pool;

#[cfg(any(feature = "cluster", feature = "sentinel"))]
use super::discovery::Seeds;
use super::{connector::Connector, endpoint::Endpoint};
use crate::error::ConfigError;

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
    pub(super) location: Location,
    username: Option<String>,
    password: Option<String>,
    #[cfg(feature = "tls")]
    certificates: redis::TlsCertificates,
}

#[derive(Clone)]
pub(super) enum Location {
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

impl RedisConfig {
    /// One server: `redis://user:password@host:6379/0`, `unix:///run/redis.sock`, or with the `tls`
    /// feature `rediss://host:6380`.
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
            #[cfg(feature = "tls")]
            certificates: redis::TlsCertificates { client_tls: None, root_cert: None },
        }
    }

    /// Gives the error that making a store would, without making one.
    #[cfg(feature = "toml")]
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        match &self.location {
            Location::Url(url) => self.endpoint(url).map(drop),
            Location::Pool(pool) => self.lend(pool).map(drop),
            #[cfg(feature = "cluster")]
            Location::Cluster(urls) => self.cluster_seeds(urls).map(drop),
            #[cfg(feature = "sentinel")]
            Location::Sentinel { urls, .. } => self.sentinels(urls).map(drop),
        }
    }

    /// The first seed is the model for the nodes that are discovered.
    #[cfg(feature = "cluster")]
    pub(super) fn cluster_seeds(&self, urls: &[String]) -> Result<Seeds, ConfigError> {
        let seeds = urls.iter().map(|url| self.endpoint(url)).collect::<Result<Vec<_>, _>>()?;
        if let Some(seed) = seeds.iter().find(|seed| seed.0.redis_settings().db() != 0) {
            return Err(ConfigError::new(format!(
                "a Cluster has only database 0; remove the number after {seed}"
            )));
        }
        Ok(Seeds { template: first(&seeds)?, endpoints: seeds })
    }

    /// The seeds are the Sentinels, and the template has the credentials for the primary.
    #[cfg(feature = "sentinel")]
    pub(super) fn sentinels(&self, urls: &[String]) -> Result<Seeds, ConfigError> {
        let sentinels = urls.iter().map(|url| self.address(url)).collect::<Result<Vec<_>, _>>()?;
        let Endpoint(model) = first(&sentinels)?;
        let login =
            redis::RedisConnectionInfo::default().set_db(model.redis_settings().db()).set_skip_set_lib_name();
        let without_database = |Endpoint(info): Endpoint| {
            let login = info.redis_settings().clone().set_db(0);
            Endpoint(info.set_redis_settings(login))
        };
        let primary = self.logged_in(Endpoint(model.set_redis_settings(login)))?;
        Ok(Seeds { template: primary, endpoints: sentinels.into_iter().map(without_database).collect() })
    }

    /// `url` with these certificates, and with its own credentials.
    fn address(&self, url: &str) -> Result<Endpoint, ConfigError> {
        let endpoint = Endpoint::parse(url)?;
        #[cfg(feature = "tls")]
        if self.has_certificates() {
            return endpoint.with_certificates(&self.certificates);
        }
        Ok(endpoint)
    }

    /// `url` with these certificates and credentials.
    pub(super) fn endpoint(&self, url: &str) -> Result<Endpoint, ConfigError> {
        self.logged_in(self.address(url)?)
    }

    fn logged_in(&self, endpoint: Endpoint) -> Result<Endpoint, ConfigError> {
        endpoint.with_login(self.username.as_deref(), self.password.as_deref())
    }

    pub(super) fn lend(&self, pool: &Pool) -> Result<Connector, ConfigError> {
        if self.username.is_some() || self.password.is_some() || self.has_certificates() {
            return Err(ConfigError::new(
                "a pool makes its own connections; give it the credentials and certificates, or use a URL",
            ));
        }
        Ok(Connector::Lent(pool.clone()))
    }

    fn has_certificates(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.certificates.root_cert.is_some() || self.certificates.client_tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

#[cfg(any(feature = "cluster", feature = "sentinel"))]
fn first(endpoints: &[Endpoint]) -> Result<Endpoint, ConfigError> {
    let none =
        || ConfigError::new(r#"the list of URLs is empty; give at least one, such as "redis://host:6379""#);
    endpoints.first().cloned().ok_or_else(none)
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
