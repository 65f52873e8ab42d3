//! How to log in to a server. Credentials are asked for at each connect, so that they can rotate.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use redis::{
    ConnectionInfo, RedisConnectionInfo,
    io::tcp::{TcpSettings, socket2::TcpKeepalive},
};

use crate::model::ConfigError;

#[derive(Clone)]
pub(crate) struct Login {
    pub(crate) info: ConnectionInfo,
    pub(super) provider: Option<Provider>,
}

impl Login {
    pub(crate) fn new(info: ConnectionInfo) -> Self {
        // Keepalive stops a NAT from forgetting a quiet connection.
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(15));
        let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(keepalive);
        let settings = replace(info.redis_settings(), None, None);
        Self { info: info.set_tcp_settings(tcp).set_redis_settings(settings), provider: None }
    }

    pub(super) fn with_credentials(
        self,
        username: Option<&str>,
        password: Option<&str>,
        provider: Option<Provider>,
    ) -> Result<Self, ConfigError> {
        let settings = replace(self.info.redis_settings(), username, password);
        // The client would skip AUTH, and run as the default user.
        let has_password = settings.password().is_some() || provider.is_some();
        if !has_password && settings.username().is_some_and(|name| name != "default") {
            return Err(ConfigError::new(format!(
                "the Redis user for {self} has no password; give one (any will do for a `nopass` user)"
            )));
        }
        Ok(Self { info: self.info.set_redis_settings(settings), provider })
    }

    #[cfg(feature = "tls")]
    pub(super) fn with_certificates(
        self,
        certificates: &redis::TlsCertificates,
    ) -> Result<Self, ConfigError> {
        use rustls::pki_types::{CertificateDer, pem::PemObject};

        if !matches!(self.info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
            return Err(ConfigError::new(format!(
                "certificates are given, but {self} is not TLS; use a rediss:// URL"
            )));
        }
        let invalid = |problem: &dyn fmt::Display| {
            ConfigError::new(format!(
                "invalid certificate or key for Redis: {problem}; give the text of a PEM file"
            ))
        };
        let chain = certificates.client_tls.as_ref().map(|client| &client.client_cert);
        for pem in certificates.root_cert.iter().chain(chain) {
            CertificateDer::from_pem_slice(pem).map_err(|error| invalid(&error))?;
        }
        let client = redis::Client::build_with_tls(self.info, certificates.clone())
            .map_err(|error| invalid(&error))?;
        Ok(Self { info: client.get_connection_info().clone(), ..self })
    }

    /// Whether the two lead to the same data, so that one's credentials may be sent in place of the other's.
    #[cfg(feature = "toml")]
    pub(super) fn is_same_server(&self, other: &Self) -> bool {
        let identity = |login: &Self| {
            let address = login.info.addr();
            let settings = login.info.redis_settings();
            (std::mem::discriminant(address), address.to_string(), settings.db())
        };
        identity(self) == identity(other)
    }
}

/// The address alone.
impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.addr().fmt(f)
    }
}

/// A password, with or without a user. See [`RedisConfig::credentials_async_fn`](crate::RedisConfig::credentials_async_fn).
#[derive(Clone)]
pub struct Credentials {
    username: Option<String>,
    password: String,
}

impl Credentials {
    /// The password of this ACL user.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: Some(username.into()), password: password.into() }
    }

    /// The password of the user that is set elsewhere, or else of the default user.
    pub fn password(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into() }
    }

    pub(super) fn apply_to(&self, login: &RedisConnectionInfo) -> RedisConnectionInfo {
        replace(login, self.username.as_deref(), Some(&self.password))
    }
}

/// Leaves out the password.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Gives the credentials of the moment, or says why it cannot.
pub(super) type Provider = Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, String>> + Send + Sync>;

pub(super) fn from_file(path: PathBuf) -> Provider {
    Arc::new(move || {
        let path = path.clone();
        let read = move || match std::fs::read_to_string(&path) {
            Ok(password) => Ok(Credentials::password(password)),
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        };
        Box::pin(async {
            tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.to_string()))
        })
    })
}

/// `login` with these credentials. One that is blank is no credential, as an empty variable gives that.
pub(crate) fn replace(
    login: &RedisConnectionInfo,
    username: Option<&str>,
    password: Option<&str>,
) -> RedisConnectionInfo {
    let is_given = |text: &&str| !text.trim().is_empty();
    let username = username.filter(is_given).or(login.username().filter(is_given));
    // The client skips AUTH unless it has a password, so a `nopass` user keeps even a blank one.
    let blank =
        password.or(login.password()).filter(|_| username.is_some_and(|name| name.trim() != "default"));
    let password = password.filter(is_given).or(login.password().filter(is_given)).or(blank);

    let mut new = RedisConnectionInfo::default().set_db(login.db()).set_protocol(login.protocol());
    if let Some(username) = username {
        new = new.set_username(username.trim());
    }
    if let Some(password) = password {
        new = new.set_password(password);
    }
    new.set_skip_set_lib_name()
}

/// `login` without the line end or byte-order mark that a secret's file adds, if its password has any.
pub(super) fn trimmed(login: &RedisConnectionInfo) -> Option<RedisConnectionInfo> {
    let password = login.password()?;
    let trimmed = password.trim_start_matches('\u{feff}').trim();
    (trimmed != password).then(|| login.clone().set_password(trimmed))
}
