//! The top-level keys of the rules file.

#[cfg(feature = "envoy")]
use std::sync::Arc;
use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use http::Uri;
use tower_weir::{
    BoxError, ClientIp, Diagnostic, Limit, Limiter, config::Config, internal, internal::parse_duration,
};

use super::fit::{Open, refuse};
#[cfg(feature = "envoy")]
use crate::frontends::envoy;
use crate::{console, frontends::proxy::OwnHeaders, operator::Catalog, plans};

pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:8080";

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) listen: SocketAddr,
    /// A file without a frontend is still good for an application, and for every command but `serve`.
    pub(crate) upstream: Option<Uri>,
    pub(crate) upstream_timeout: Duration,
    pub(crate) upstream_headers: OwnHeaders,
    pub(crate) plans: plans::Settings,
    pub(crate) forward_auth: Option<SocketAddr>,
    pub(crate) envoy_listen: Option<SocketAddr>,
    #[cfg(feature = "envoy")]
    pub(crate) envoy: Arc<envoy::Settings>,
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) console: Option<console::Settings>,
    /// The likely mistakes in the gateway's own settings.
    pub(crate) diagnostics: Vec<Diagnostic>,
}

impl Settings {
    pub(crate) fn load(path: &Path) -> Result<Self, BoxError> {
        Self::read(internal::load(path)?, path)
    }

    #[cfg_attr(not(feature = "envoy"), allow(unused_variables))]
    pub(crate) fn read(config: Config, path: &Path) -> Result<Self, BoxError> {
        #[cfg(feature = "envoy")]
        envoy::check_keys(&config)?;
        let listen =
            internal::setting(&config, "listen", address)?.map_or_else(|| address(DEFAULT_LISTEN), Ok)?;
        let has_upstream = internal::setting(&config, "upstream", |_| Ok::<_, String>(()))?.is_some();
        let mut own = Vec::from_iter(has_upstream.then_some(("listen", listen)));
        let mut listener = |key: &'static str| {
            internal::setting(&config, key, |text| {
                let address = address(text)?;
                if let Some((other, _)) =
                    own.iter().find(|(_, known)| *known == address && address.port() != 0)
                {
                    return Err(format!("it is the same as `{other}`; choose another port"));
                }
                own.push((key, address));
                Ok(address)
            })
        };
        let admin = listener("admin")?;
        let console = console::Settings::read(&config, listener("console.listen")?)?;
        let forward_auth = listener("forward_auth")?;
        let envoy_listen = listener("envoy.listen")?;
        let upstream = internal::setting(&config, "upstream", |text| upstream(text, &own))?;
        let upstream_timeout = internal::setting(&config, "upstream_timeout", parse_duration)?
            .unwrap_or(Duration::from_secs(60));

        let upstream_headers = OwnHeaders::read(&config)?;
        let plans = plans::Settings::read(&config, upstream_headers.ids())?;
        if let Some((key, _)) = plans.urls().find(|(_, url)| own.iter().any(|(_, own)| reaches(url, *own))) {
            refuse(&config, key, "it leads back to this gateway's own listener; name the service itself")?;
        }

        let open =
            Open { proxy: has_upstream, forward_auth: forward_auth.is_some(), envoy: envoy_listen.is_some() };
        let mut diagnostics = open.check(&config)?;
        diagnostics.extend(open.check_plans(&config, &plans, &upstream_headers)?);
        #[cfg(not(feature = "envoy"))]
        internal::setting(&config, "envoy.listen", |_| {
            Err::<(), _>(
                "this `weir` was built without its `envoy` feature; build it with the default features",
            )
        })?;
        #[cfg(feature = "envoy")]
        let envoy = Arc::new(envoy::Settings::read(&config, path, &mut diagnostics)?);
        Ok(Self {
            config,
            listen,
            upstream,
            upstream_timeout,
            upstream_headers,
            plans,
            forward_auth,
            envoy_listen,
            #[cfg(feature = "envoy")]
            envoy,
            admin,
            console,
            diagnostics,
        })
    }

    /// The limits, for a console that works on this `limiter`.
    pub(crate) fn catalog(&self, limiter: &Limiter) -> Catalog {
        Catalog::new(
            self.config.clone(),
            #[cfg(feature = "envoy")]
            self.envoy.clone(),
            Some(limiter.clone()),
        )
    }

    fn console_listen(&self) -> Option<SocketAddr> {
        self.console.as_ref().map(|console| console.listen)
    }

    pub(crate) fn envoy_limits(&self) -> Vec<Limit> {
        #[cfg(feature = "envoy")]
        return self.envoy.domains.limits().collect();
        #[cfg(not(feature = "envoy"))]
        Vec::new()
    }

    /// The names of the limits, and of Envoy's domains.
    pub(crate) fn names(&self) -> HashSet<String> {
        let rules = self.config.rules();
        let names = internal::limits(&rules).map(|limit| limit.name().to_owned());
        #[cfg(feature = "envoy")]
        let names = names.chain(self.envoy.domains.names());
        names.collect()
    }

    pub(crate) fn client_ip(&self) -> ClientIp {
        internal::client_ip(&self.config.rules()).clone()
    }

    /// Each URL that the gateway connects to, with its key in the file.
    pub(crate) fn urls(&self) -> impl Iterator<Item = (&'static str, &Uri)> {
        self.upstream.iter().map(|upstream| ("upstream", upstream)).chain(self.plans.urls())
    }

    /// The address of each frontend.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        [self.upstream.as_ref().map(|_| self.listen), self.forward_auth, self.envoy_listen]
            .into_iter()
            .flatten()
    }

    /// The settings that differ from `running` and cannot change while it runs.
    pub(crate) fn need_restart(&self, running: &Self) -> impl Iterator<Item = &'static str> {
        let settings = [
            ("listen", self.listen != running.listen),
            ("upstream", self.upstream.is_some() != running.upstream.is_some()),
            ("forward_auth", self.forward_auth != running.forward_auth),
            ("envoy.listen", self.envoy_listen != running.envoy_listen),
            ("admin", self.admin != running.admin),
            ("console.listen", self.console_listen() != running.console_listen()),
            ("[store]", internal::needs_new_limiter(&self.config, &running.config)),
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
fn upstream(text: &str, own: &[(&str, SocketAddr)]) -> Result<Uri, &'static str> {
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
    if own.iter().any(|(_, own)| reaches(&uri, *own)) {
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
