//! How to log in to one of the servers that the configuration names.

use std::{fmt, time::Duration};

use redis::{
    ConnectionInfo,
    io::tcp::{TcpSettings, socket2::TcpKeepalive},
};

use super::credentials::{self, Provider};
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
        let settings = credentials::replace(info.redis_settings(), None, None);
        Self { info: info.set_tcp_settings(tcp).set_redis_settings(settings), provider: None }
    }

    pub(super) fn with_credentials(
        self,
        username: Option<&str>,
        password: Option<&str>,
        provider: Option<Provider>,
    ) -> Result<Self, ConfigError> {
        let settings = credentials::replace(self.info.redis_settings(), username, password);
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
            let (address, settings) = (login.info.addr(), login.info.redis_settings());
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
