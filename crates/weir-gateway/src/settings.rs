//! The top-level keys of the rules file.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use http::Uri;
use tower_weir::{
    BoxError,
    config::{Config, parse_duration},
};

pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:8080";

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) listen: SocketAddr,
    /// A file without one is still good for an application, and for every command but `serve`.
    pub(crate) upstream: Option<Uri>,
    pub(crate) upstream_timeout: Duration,
    pub(crate) admin: Option<SocketAddr>,
}

impl Settings {
    pub(crate) fn load(path: &Path) -> Result<Self, BoxError> {
        Self::read(Config::load(path)?)
    }

    pub(crate) fn read(config: Config) -> Result<Self, BoxError> {
        let listen =
            config.gateway_setting("listen", address)?.map_or_else(|| address(DEFAULT_LISTEN), Ok)?;
        let admin = config.gateway_setting("admin", |text| match address(text)? {
            admin if admin == listen && admin.port() != 0 => {
                Err("it is the same as `listen`; choose another port".into())
            }
            admin => Ok::<_, String>(admin),
        })?;
        let upstream = config.gateway_setting("upstream", |text| upstream(text, [Some(listen), admin]))?;
        let upstream_timeout =
            config.gateway_setting("upstream_timeout", parse_duration)?.unwrap_or(Duration::from_secs(60));
        Ok(Self { config, listen, upstream, upstream_timeout, admin })
    }

    /// The settings that differ from `running` and cannot change while it runs.
    pub(crate) fn need_restart(&self, running: &Self) -> impl Iterator<Item = &'static str> {
        let settings = [
            ("listen", self.listen != running.listen),
            ("admin", self.admin != running.admin),
            ("[store]", self.config.needs_new_limiter(&running.config)),
        ];
        settings.into_iter().filter(|(_, has_changed)| *has_changed).map(|(name, _)| name)
    }
}

pub(crate) fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let local = text.strip_prefix("localhost:").and_then(|port| port.parse().ok());
    let parsed = local.map_or_else(|| text.parse(), |port| Ok((Ipv4Addr::LOCALHOST, port).into()));
    parsed.map_err(|_| {
        format!("invalid address {text:?}; write an IP address and a port, such as \"0.0.0.0:8080\"")
    })
}

/// The text is never quoted back, as it may hold a password.
fn upstream(text: &str, own: [Option<SocketAddr>; 2]) -> Result<Uri, &'static str> {
    const FORM: &str = "write a scheme, a host and a port, such as \"http://127.0.0.1:3000\"";
    let uri: Uri = text.trim().parse().map_err(|_| FORM)?;
    let (Some("http" | "https"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err(FORM);
    };
    if authority.as_str().contains('@') {
        return Err("it cannot hold a user or a password; remove them");
    }
    if uri.path() != "/" || uri.query().is_some() {
        return Err("requests keep their own path and query; remove what follows the port");
    }
    if authority.host().is_empty() || authority.as_str() != authority.host() && authority.port().is_none() {
        return Err(FORM);
    }
    if own.into_iter().flatten().any(|own| reaches(&uri, own)) {
        return Err("it leads back to this gateway's own listener; name the service behind it");
    }
    Ok(uri)
}

pub(crate) fn reaches(upstream: &Uri, own: SocketAddr) -> bool {
    let port = upstream.port_u16().unwrap_or(if upstream.scheme_str() == Some("https") { 443 } else { 80 });
    let host = upstream.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = |to: SocketAddr| std::net::UdpSocket::bind((to.ip(), 0)).is_ok();
    // Only a clash of ports is worth a name lookup.
    port == own.port()
        && (host, port).to_socket_addrs().into_iter().flatten().any(|to| {
            to.ip().to_canonical() == own.ip()
                || to.ip().is_unspecified()
                || own.ip().is_unspecified() && is_local(to)
        })
}
