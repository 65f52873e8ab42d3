//! The gateway from start to stop.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};
use tower_weir::{BoxError, Limiter, internal};

use super::{
    admin, key_forms, open_frontends::Frontends, reload::Reloader, settings::Settings, workers::Workers,
};
use crate::{lifetime::Lifetime, plans::Notifier};

pub(crate) async fn file(
    path: PathBuf,
    drain_delay: Duration,
    drain_timeout: Duration,
) -> Result<(), BoxError> {
    let reloader = Reloader::new(path.clone())?;
    let settings = Settings::load(&path)?;
    let gateway = Gateway::start(&settings).await?;
    let frontends = gateway.frontends.clone();
    tokio::spawn(reloader.run(settings, move |settings| frontends.update(settings)));
    gateway.run_until_stopped(drain_delay, drain_timeout).await
}

pub(crate) struct Gateway {
    pub(crate) frontends: Arc<Frontends>,
    limiter: Limiter,
    is_ready: Arc<AtomicBool>,
    lifetime: Lifetime,
    stop_signals: [Signal; 2],
    _workers: Workers,
}

impl Gateway {
    pub(crate) async fn start(settings: &Settings) -> Result<Self, BoxError> {
        if settings.listeners().next().is_none() {
            return Err("`upstream` is missing; add upstream = \"http://127.0.0.1:3000\", or another frontend: `forward_auth` or [envoy]".into());
        }
        let stop_signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let lifetime = Lifetime::default();
        let workers = Workers::start()?;
        let is_ready = Arc::new(AtomicBool::new(false));
        let admin = settings.admin.map(|address| admin::start(address, is_ready.clone())).transpose()?;
        let notifier = Arc::new(Notifier::default());
        notifier.update(&settings.plans);
        let limiter = notifier.limiter(&settings.config)?;
        // The first requests should already have any live overrides. The limiter itself reports a Redis that is
        // unavailable.
        let _ = timeout(Duration::from_secs(2), limiter.overrides()).await;
        let rules = settings.config.rules();
        timeout(Duration::from_secs(2), key_forms::check(&limiter, &rules)).await.unwrap_or(Ok(()))?;
        let frontends =
            Arc::new(Frontends::open(settings, &limiter, notifier, admin, &workers, &lifetime).await?);
        is_ready.store(true, Relaxed);
        Ok(Self { frontends, limiter, is_ready, lifetime, stop_signals, _workers: workers })
    }

    /// Fails if it had to give up usage.
    pub(crate) async fn run_until_stopped(
        mut self,
        drain_delay: Duration,
        drain_timeout: Duration,
    ) -> Result<(), BoxError> {
        let [terminate, interrupt] = &mut self.stop_signals;
        let mut stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        stop().await;
        self.is_ready.store(false, Relaxed);
        self.frontends.announce_stop().await;
        tracing::info!(delay = ?drain_delay, timeout = ?drain_timeout, "stopping; finishing the requests in flight");
        let finish = async {
            // A load balancer needs time to see that, and sends new connections until it has.
            sleep(drain_delay).await;
            let start = Instant::now();
            let is_drained = timeout(drain_timeout, self.lifetime.drain()).await.is_ok();
            if !is_drained {
                self.lifetime.cut_off().await;
                internal::abandon_slots(&self.limiter).await;
            }
            // Redis gets the rest of the time to come back, so that pending usage need not be recovered from the log.
            internal::send_pending(&self.limiter, drain_timeout.saturating_sub(start.elapsed())).await;
            is_drained
        };
        tokio::select! {
            is_drained = finish => match is_drained {
                true => tracing::info!("stopped"),
                false => tracing::warn!("stopped, cutting off the requests that were left"),
            },
            () = stop() => tracing::warn!("stopped at once on a second signal"),
        }
        match internal::give_up(&self.limiter).await {
            0 => Ok(()),
            sums => Err(format!(
                "some usage has not reached Redis, and is in this log (lines: {sums}); load it with `weir recover`"
            )
            .into()),
        }
    }
}
