//! One server's address and credentials, checked.

use std::{fmt, time::Duration};

use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    aio::MultiplexedConnection,
    io::tcp::{TcpSettings, socket2::TcpKeepalive},
};

use super::failure::{store_error, timed_out};
use crate::error::{ConfigError, StoreError};

/// Far longer than a request's deadline, so that a slow handshake still gets done.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Endpoint(pub(super) ConnectionInfo);

impl Endpoint {
    pub(super) fn parse(url: &str) -> Result<Self, ConfigError> {
        let url = url.trim();
        let invalid = |problem: &str| {
            let fix = "write \"redis://user:password@host:6379/0\", \"rediss://host:6380\" or \
                       \"unix:///run/redis.sock\", with any / ? # @ in the password percent-encoded";
            ConfigError::invalid("Redis URL", &redacted(url), format!("{problem}; {fix}"))
        };
        if !cfg!(feature = "tls") && url.to_ascii_lowercase().starts_with("rediss:") {
            return Err(invalid("TLS needs tower-weir's `tls` feature"));
        }
        let info = url.into_connection_info().map_err(|error| {
            let text = error.to_string();
            invalid(text.split(" - ").next().unwrap_or(&text))
        })?;
        // Keepalive stops a NAT from forgetting a quiet connection.
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(15));
        let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(keepalive);
        let login = info.redis_settings().clone().set_skip_set_lib_name();
        Ok(Self(info.set_tcp_settings(tcp).set_redis_settings(login)))
    }

    pub(super) fn with_login(
        self,
        username: Option<&str>,
        password: Option<&str>,
    ) -> Result<Self, ConfigError> {
        let mut login = self.0.redis_settings().clone();
        if let Some(username) = username {
            login = login.set_username(username);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        // The client would skip AUTH, and run as the default user.
        if login.password().is_none() && login.username().is_some_and(|name| name != "default") {
            return Err(ConfigError::new(format!(
                "the Redis user for {self} has no password; give one (any will do for a `nopass` user)"
            )));
        }
        Ok(Self(self.0.set_redis_settings(login)))
    }

    #[cfg(feature = "tls")]
    pub(super) fn with_certificates(
        self,
        certificates: &redis::TlsCertificates,
    ) -> Result<Self, ConfigError> {
        use rustls::pki_types::{CertificateDer, pem::PemObject};

        if !matches!(self.0.addr(), ConnectionAddr::TcpTls { .. }) {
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
        let client =
            redis::Client::build_with_tls(self.0, certificates.clone()).map_err(|error| invalid(&error))?;
        Ok(Self(client.get_connection_info().clone()))
    }

    /// The same credentials and certificates, for another server.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn at(&self, (new_host, new_port): &super::failure::Address) -> Self {
        let mut address = self.0.addr().clone();
        match &mut address {
            ConnectionAddr::TcpTls { host, port, .. } => (*host, *port) = (new_host.clone(), *new_port),
            other => *other = ConnectionAddr::Tcp(new_host.clone(), *new_port),
        }
        Self(self.0.clone().set_addr(address))
    }

    pub(super) async fn connect(&self) -> Result<MultiplexedConnection, StoreError> {
        self.choose_crypto_provider();
        // The client's own timeouts would cut off a slow handshake or a long deadline.
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connect = async {
            redis::Client::open(self.0.clone())?.get_multiplexed_async_connection_with_config(&config).await
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
            Ok(result) => result.map_err(|error| store_error(&self.to_string(), &error)),
            Err(_) => Err(timed_out(&self.to_string())),
        }
    }

    /// Picks a crypto provider if the application has not, because rustls panics when it finds none
    /// or two. Called just before connecting, to leave the application time to choose.
    fn choose_crypto_provider(&self) {
        #[cfg(feature = "tls")]
        if matches!(self.0.addr(), ConnectionAddr::TcpTls { .. })
            && rustls::crypto::CryptoProvider::get_default().is_none()
        {
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
    }
}

/// The address alone.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ConnectionAddr::fmt(self.0.addr(), f)
    }
}

/// `url` without anything that may be a password, however malformed it is.
fn redacted(url: &str) -> String {
    let (scheme, rest) = match url.find("://") {
        Some(end) if url[..end].chars().all(|c| c.is_ascii_alphabetic() || c == '+') => url.split_at(end + 3),
        _ => ("", url),
    };
    let (login, rest) = match rest.rsplit_once('@') {
        // The `@` is inside an option, and what follows may be the end of a password.
        Some((before, _)) if before.contains('=') => return format!("{scheme}***"),
        Some((_, rest)) => ("***@", rest),
        None => ("", rest),
    };
    // Options can hold a password, and so can what stands where the port belongs.
    let options = rest.find(['?', '#', ',', ';', ' ']).unwrap_or(rest.len());
    let host = rest[..options].rfind(']').unwrap_or(0);
    let port = rest[host..options].find(':').map(|colon| host + colon + 1).filter(|&start| {
        let port = rest[start..options].split('/').next().unwrap_or_default();
        port.len() > 5 || !port.bytes().all(|byte| byte.is_ascii_digit())
    });
    let shown = port.unwrap_or(options);
    format!("{scheme}{login}{}{}", &rest[..shown], if shown < rest.len() { "***" } else { "" })
}
