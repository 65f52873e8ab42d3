//! One server's address, and connecting to it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, RedisFuture, aio::MultiplexedConnection,
    io::AsyncDNSResolver,
};

use super::login::{self, Login};
use crate::{
    model::{StoreError, StoreErrorKind},
    store::redis::failure::{store_error, timed_out},
};

/// Far longer than a request's deadline, so that a slow handshake still gets done.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Endpoint {
    /// Shared with the servers that are discovered through this one, and replaced when the file is reloaded.
    login: Arc<ArcSwap<Login>>,
    /// Set for a server that was discovered, in place of the login's own address.
    discovered: Option<Node>,
}

/// A server as a Cluster or a Sentinel announces it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Node {
    pub(crate) host: String,
    pub(crate) port: u16,
    /// Announced beside an IP address.
    pub(crate) hostname: Option<String>,
}

impl Endpoint {
    pub(crate) fn new(login: Login) -> Self {
        Self { login: Arc::new(ArcSwap::from_pointee(login)), discovered: None }
    }

    /// The same credentials and certificates, for another server.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(crate) fn at(&self, node: Node) -> Self {
        Self { login: self.login.clone(), discovered: Some(node) }
    }

    /// Uses `login` from the next connect on, if it is for the same server.
    #[cfg(feature = "toml")]
    pub(crate) fn renew(&self, login: Login) {
        if self.login.load().is_same_server(&login) {
            self.login.store(Arc::new(login));
        }
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn host(&self) -> String {
        host(self.info(&self.login.load()).addr()).unwrap_or("localhost").to_owned()
    }

    pub(crate) async fn connect(&self) -> Result<MultiplexedConnection, StoreError> {
        let login = self.login.load_full();
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, self.log_in(&login)).await;
        connected.unwrap_or_else(|_| Err(timed_out(&self.to_string())))
    }

    async fn log_in(&self, login: &Login) -> Result<MultiplexedConnection, StoreError> {
        let info = self.info(login);
        let mut settings = info.redis_settings().clone();
        if let Some(provider) = &login.provider {
            let failed = |cause| {
                StoreError::new(StoreErrorKind::Auth, format!("no credentials for Redis at {self}: {cause}"))
            };
            settings = provider().await.map_err(failed)?.apply_to(&settings);
        }
        // Spaces around a password nearly always come from its file, but Redis does allow them.
        if let Some(trimmed) = login::trimmed(&settings) {
            match self.open(info.clone().set_redis_settings(trimmed), login).await {
                Err(error) if error.kind() == StoreErrorKind::Auth => {}
                other => return other,
            }
        }
        self.open(info.set_redis_settings(settings), login).await
    }

    /// A node may be announced by its IP address while its certificate has only a name. That can be
    /// the hostname announced with it, or the name that we were given for the whole service.
    async fn open(&self, info: ConnectionInfo, login: &Login) -> Result<MultiplexedConnection, StoreError> {
        let mut result = connect(info.clone(), None).await;
        if let Some(node) = &self.discovered
            && let Ok(address) = node.host.parse()
        {
            for name in node.hostname.as_deref().into_iter().chain(host(login.info.addr())) {
                if result.as_ref().is_err_and(|error| error.to_string().contains("not valid for name")) {
                    result = connect(with_host(&info, name, node.port), Some(address)).await;
                }
            }
        }
        result.map_err(|error| store_error(&self.to_string(), &error))
    }

    fn info(&self, login: &Login) -> ConnectionInfo {
        match &self.discovered {
            Some(node) => with_host(&login.info, &node.host, node.port),
            None => login.info.clone(),
        }
    }
}

/// The address alone.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info(&self.login.load()).addr().fmt(f)
    }
}

/// With an `address`, the host is only the name that the certificate must have.
async fn connect(info: ConnectionInfo, address: Option<IpAddr>) -> redis::RedisResult<MultiplexedConnection> {
    // rustls panics when it finds no crypto provider or two. One is chosen this late to leave the
    // application time to choose its own.
    #[cfg(feature = "tls")]
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. })
        && rustls::crypto::CryptoProvider::get_default().is_none()
    {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    // The client's own timeouts would cut off a slow handshake or a long deadline.
    let mut config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    if let Some(address) = address {
        config = config.set_dns_resolver(FixedAddress(address));
    }
    #[cfg(feature = "_simulation")]
    if let Some(connected) = crate::simulation::connect(&info, &config).await {
        return connected;
    }
    redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

struct FixedAddress(IpAddr);

impl AsyncDNSResolver for FixedAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as Box<_>) })
    }
}

fn host(address: &ConnectionAddr) -> Option<&str> {
    match address {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
        _ => None,
    }
}

fn with_host(info: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = info.addr().clone();
    match &mut address {
        ConnectionAddr::TcpTls { host, port, .. } => (*host, *port) = (new_host.to_owned(), new_port),
        other => *other = ConnectionAddr::Tcp(new_host.to_owned(), new_port),
    }
    info.clone().set_addr(address)
}
