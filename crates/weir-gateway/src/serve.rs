//! The gateway from start to stop.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use http::Request;
use hyper::{body::Incoming, service::service_fn};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tower::{Layer, Service};
use tower_weir::{BoxError, Limiter, PeerAddr, RateLimitLayer};

use crate::{
    admin,
    listener::{Lifetime, Listener},
    proxy::{Proxy, prepare_for_limiter},
    reload::Reloader,
    settings::Settings,
    workers::Workers,
};

pub(crate) async fn file(path: PathBuf, drain_timeout: Duration) -> Result<(), BoxError> {
    // Made first, so that a change or a SIGHUP during start-up is not missed.
    let reloader = Reloader::new(path.clone())?;
    let settings = Settings::load(&path)?;
    let gateway = Gateway::start(&settings)?;
    tokio::spawn(reloader.run(
        settings,
        gateway.admin,
        gateway.limiter.clone(),
        gateway.layer.clone(),
        gateway.proxy.clone(),
    ));
    gateway.run_until_stopped(drain_timeout).await;
    Ok(())
}

pub(crate) struct Gateway {
    pub(crate) address: SocketAddr,
    admin: Option<SocketAddr>,
    limiter: Limiter,
    layer: RateLimitLayer,
    proxy: Arc<Proxy>,
    lifetime: Lifetime,
    stop_signals: [Signal; 2],
    _workers: Workers,
}

impl Gateway {
    pub(crate) fn start(settings: &Settings) -> Result<Self, BoxError> {
        let stop_signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let lifetime = Lifetime::default();
        let proxy = Arc::new(Proxy::new(settings, lifetime.clone())?);
        let workers = Workers::start()?;
        let listener = Listener::bind(settings.listen)?.spread_over(&workers);
        let admin = settings.admin.map(admin::start).transpose()?;
        let limiter = settings.config.limiter()?;
        let layer = RateLimitLayer::new(limiter.clone(), settings.config.rules());
        let gateway = Self {
            address: listener.address,
            admin,
            limiter,
            layer,
            proxy,
            lifetime,
            stop_signals,
            _workers: workers,
        };

        let (layer, proxy) = (gateway.layer.clone(), gateway.proxy.clone());
        listener.serve(&gateway.lifetime, move |peer| {
            let client = proxy.client(peer);
            let limited = layer.layer(tower::service_fn(move |request| client.clone().forward(request)));
            service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(PeerAddr::new(peer));
                prepare_for_limiter(&mut request);
                // The proxy is always ready.
                limited.clone().call(request)
            })
        });
        let store = if settings.config.uses_redis() { "redis" } else { "memory" };
        tracing::info!(address = %gateway.address, store, "listening");
        Ok(gateway)
    }

    pub(crate) async fn run_until_stopped(mut self, drain_timeout: Duration) {
        let [terminate, interrupt] = &mut self.stop_signals;
        let mut stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        stop().await;
        tracing::info!(timeout = ?drain_timeout, "stopping; finishing the requests in flight");
        let finish = async {
            let is_drained = tokio::time::timeout(drain_timeout, self.lifetime.drain()).await.is_ok();
            self.limiter.flush().await;
            is_drained
        };
        tokio::select! {
            is_drained = finish => match is_drained {
                true => tracing::info!("stopped"),
                false => tracing::warn!("stopped, cutting off the requests that were left"),
            },
            () = stop() => tracing::warn!("stopped at once on a second signal"),
        }
    }
}
