//! The frontends of a running gateway. They share one limiter, one set of workers, and one way to stop.

use std::{net::SocketAddr, sync::Arc};

use tower_weir::{BoxError, Limiter, RateLimitLayer, internal};

use super::{
    listener::Listener,
    settings::{Settings, reaches},
    workers::Workers,
};
#[cfg(feature = "envoy")]
use crate::frontends::Envoy;
use crate::{
    capacity::Capacity,
    console::Console,
    frontends::{ForwardAuth, Proxy, proxy},
    lifetime::Lifetime,
    plans::{Lookups, Notifier},
};

pub(crate) struct Frontends {
    /// Where each listens, the proxy first.
    pub(crate) addresses: Vec<SocketAddr>,
    admin: Option<SocketAddr>,
    /// The console, and where it listens.
    pub(crate) console: Option<(Console, SocketAddr)>,
    limiter: Limiter,
    lookups: Lookups,
    notifier: Arc<Notifier>,
    /// Envoy's frontend has no use for one.
    layer: Option<RateLimitLayer>,
    proxy: Option<Arc<Proxy>>,
    forward_auth: Option<Arc<ForwardAuth>>,
    #[cfg(feature = "envoy")]
    envoy: Option<Arc<Envoy>>,
}

impl Frontends {
    pub(crate) async fn open(
        settings: &Settings,
        limiter: &Limiter,
        notifier: Arc<Notifier>,
        admin: Option<SocketAddr>,
        workers: &Workers,
        lifetime: &Lifetime,
    ) -> Result<Self, BoxError> {
        let [capacity, upstream_capacity] = Capacity::from_file_limit();
        let bind = |address| Listener::bind(address).map(|listener| listener.spread_over(workers, &capacity));
        // All are bound before any serves, so that a port that is taken stops the start.
        let listeners = settings.listeners().map(bind).collect::<Result<Vec<_>, _>>()?;
        let lookups = Lookups::new(limiter.clone());
        lookups.attach(&settings.plans, &settings.config.rules());
        let has_http = settings.upstream.is_some() || settings.forward_auth.is_some();
        let layer = has_http.then(|| RateLimitLayer::new(limiter.clone(), settings.config.rules()));
        let frontends = Self {
            addresses: listeners.iter().map(|listener| listener.address).collect(),
            admin,
            console: open_console(settings, limiter, lifetime)?,
            limiter: limiter.clone(),
            lookups,
            notifier,
            layer: layer.clone(),
            proxy: settings
                .upstream
                .as_ref()
                .map(|_| Proxy::new(for_proxy(settings)?, lifetime.clone(), upstream_capacity))
                .transpose()?
                .map(Arc::new),
            forward_auth: settings
                .forward_auth
                .and(layer)
                .map(|layer| Arc::new(ForwardAuth::new(settings.client_ip(), &layer, capacity))),
            #[cfg(feature = "envoy")]
            envoy: match settings.envoy_listen {
                Some(_) => {
                    let uses_redis = internal::uses_redis(&settings.config);
                    Some(Envoy::new(limiter.clone(), uses_redis, settings.envoy.clone()).await)
                }
                None => None,
            },
        };

        log_warnings(settings);
        let store = if internal::uses_redis(&settings.config) { "redis" } else { "memory" };
        let mut listeners = listeners.into_iter();
        let mut next = |frontend: &str| {
            listeners
                .next()
                .inspect(|listener| tracing::info!(address = %listener.address, frontend, store, "listening"))
        };
        if let Some((proxy, layer)) = frontends.proxy.clone().zip(frontends.layer.clone())
            && let Some(listener) = next("proxy")
        {
            listener.serve(lifetime, move |peer| proxy.service(&layer, peer));
        }
        if let Some(forward_auth) = frontends.forward_auth.clone()
            && let Some(listener) = next("forward_auth")
        {
            listener.serve(lifetime, move |peer| forward_auth.service(peer));
        }
        #[cfg(feature = "envoy")]
        if let Some((envoy, listener)) = frontends.envoy.clone().zip(next("envoy")) {
            listener.serve(lifetime, move |_| envoy.service());
        }
        Ok(frontends)
    }

    /// Applies all of the new settings, or none.
    pub(crate) fn update(&self, settings: &Settings) -> Result<(), BoxError> {
        // The file may name other listeners than those that run.
        let own = Vec::from_iter(
            self.addresses.iter().chain(&self.admin).chain(self.console.iter().map(|(_, address)| address)),
        );
        if let Some((key, _)) = settings.urls().find(|(_, url)| own.iter().any(|own| reaches(url, **own))) {
            return Err(format!("`{key}` leads to one of the running listeners").into());
        }
        if self.forward_auth.is_some() && settings.forward_auth.is_none() {
            return Err("`forward_auth` is missing, and its frontend is open; put it back, or restart".into());
        }
        #[cfg(feature = "envoy")]
        if self.envoy.is_some() && settings.envoy_listen.is_none() {
            return Err("[envoy] is missing, and its frontend is open; put it back, or restart".into());
        }
        if self.console.is_some() && settings.console.is_none() {
            return Err("[console] is missing, and the console is open; put it back, or restart".into());
        }
        if let Some(layer) = &self.layer {
            internal::check_new_rules(layer, &settings.config.rules())?;
        }
        if let Some(proxy) = &self.proxy {
            proxy.update(for_proxy(settings)?)?;
        }
        self.forward_auth.iter().for_each(|frontend| frontend.update(settings.client_ip()));
        self.notifier.update(&settings.plans);
        self.lookups.attach(&settings.plans, &settings.config.rules());
        self.layer.iter().for_each(|layer| layer.set_rules(settings.config.rules()));
        #[cfg(feature = "envoy")]
        self.envoy.iter().for_each(|frontend| frontend.update(settings.envoy.clone()));
        if let Some(((console, _), new)) = self.console.as_ref().zip(settings.console.as_ref()) {
            console.update(settings.catalog(&self.limiter), new.access.clone());
        }
        settings.config.renew_credentials(&self.limiter);
        log_warnings(settings);
        Ok(())
    }

    /// Tells those who ask about health that a stop is coming.
    pub(crate) async fn announce_stop(&self) {
        #[cfg(feature = "envoy")]
        if let Some(envoy) = &self.envoy {
            envoy.announce_stop().await;
        }
    }
}

fn open_console(
    settings: &Settings,
    limiter: &Limiter,
    lifetime: &Lifetime,
) -> Result<Option<(Console, SocketAddr)>, BoxError> {
    let Some(own) = &settings.console else { return Ok(None) };
    let listener = Listener::bind(own.listen)?;
    let address = listener.address;
    let console = Console::new(settings.catalog(limiter), own.access.clone());
    let served = console.clone();
    listener.serve(lifetime, move |peer| served.service(peer));
    tracing::info!(%address, "serving the console");
    if !internal::uses_redis(&settings.config) {
        tokio::spawn(keep_activity_in_memory(limiter.clone()));
    }
    Ok(Some((console, address)))
}

/// A limiter in memory has no task of its own that would put each decision down to its time.
async fn keep_activity_in_memory(limiter: Limiter) {
    let mut ticks = tokio::time::interval(internal::PUBLISH_INTERVAL);
    loop {
        ticks.tick().await;
        internal::publish_activity(&limiter).await;
    }
}

fn for_proxy(settings: &Settings) -> Result<proxy::Settings, BoxError> {
    let uri =
        settings.upstream.clone().ok_or("`upstream` is missing; add upstream = \"http://127.0.0.1:3000\"")?;
    Ok(proxy::Settings {
        uri,
        timeout: settings.upstream_timeout,
        headers: settings.upstream_headers.clone(),
        rules: settings.config.rules(),
    })
}

fn log_warnings(settings: &Settings) {
    for warning in &settings.diagnostics {
        tracing::warn!("{warning}");
    }
}
