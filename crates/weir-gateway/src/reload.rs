//! Applies the file again when it changes, and on SIGHUP.

use std::{io, net::SocketAddr, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tower_weir::{BoxError, Limiter, RateLimitLayer};

use crate::{proxy::Proxy, settings::Settings};

/// Looking at the path, rather than watching a file, also catches a rename and a swapped symlink.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What tells one version of the file from another, or `None` while there is no file.
type Version = Option<(u64, u64, i64, i64)>;

pub(crate) struct Reloader {
    path: PathBuf,
    applied: Version,
    hangup: Signal,
}

impl Reloader {
    pub(crate) fn new(path: PathBuf) -> io::Result<Self> {
        let mut reloader = Self { path, applied: None, hangup: signal(SignalKind::hangup())? };
        reloader.applied = reloader.version();
        Ok(reloader)
    }

    pub(crate) async fn run(
        mut self,
        running: Settings,
        admin: Option<SocketAddr>,
        limiter: Limiter,
        layer: RateLimitLayer,
        proxy: Arc<Proxy>,
    ) {
        loop {
            self.changed().await;
            self.applied = self.version();
            let file = self.path.display();
            let result = tokio::task::block_in_place(|| {
                let settings = Settings::load(&self.path)?;
                if settings
                    .upstream
                    .as_ref()
                    .zip(admin)
                    .is_some_and(|(uri, admin)| crate::settings::reaches(uri, admin))
                {
                    return Err("`upstream` leads to the running admin listener".into());
                }
                proxy.update(&settings)?;
                layer.set_rules(settings.config.rules());
                settings.config.renew_credentials(&limiter);
                Ok::<_, BoxError>(settings)
            });
            metrics::counter!("weir_reloads_total", "result" => if result.is_ok() { "ok" } else { "error" })
                .increment(1);
            match result {
                Ok(settings) => {
                    for setting in settings.need_restart(&running) {
                        tracing::warn!(setting, "this setting has changed, and needs a restart to apply");
                    }
                    tracing::info!(%file, "reloaded");
                }
                Err(error) => tracing::error!(%error, "cannot reload; the old rules stay"),
            }
        }
    }

    /// Waits for a signal, or until a new version has stayed the same for two looks. A file that is half
    /// written could otherwise load, with half of its limits.
    async fn changed(&mut self) {
        let mut seen = self.applied;
        while tokio::time::timeout(POLL_INTERVAL, self.hangup.recv()).await.is_err() {
            let before = std::mem::replace(&mut seen, self.version());
            if seen != self.applied && seen == before {
                return;
            }
        }
    }

    fn version(&self) -> Version {
        let file = std::fs::metadata(&self.path).ok()?;
        Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
    }
}
