//! Applies the file again when it or one that it names changes, and on SIGHUP.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};
use tower_weir::{BoxError, config::Config, internal};

use super::{recorder, settings::Settings};

/// Looking at the path, rather than watching a file, also catches a rename and a swapped symlink.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A reload can fail for a reason outside the files, such as a lack of descriptors, so it is tried again.
const POLLS_TO_RETRY: u32 = 8;

/// What tells one version of a file from another, or `None` while there is no file.
type Version = Option<(u64, u64, i64, i64)>;

pub(crate) struct Reloader {
    path: PathBuf,
    /// The version of the rules file that was read last.
    applied: Version,
    /// The same for the files that it names.
    others: Vec<(PathBuf, Version)>,
    hangup: Signal,
}

impl Reloader {
    /// Call it before the settings are loaded, so that a change or a SIGHUP during start-up is not missed.
    pub(crate) fn new(path: PathBuf) -> io::Result<Self> {
        let hangup = signal(SignalKind::hangup())?;
        let applied = version(&path);
        let others = internal::load(&path).map(|config| others(&config, &path)).unwrap_or_default();
        Ok(Self { applied, others, path, hangup })
    }

    /// `apply` must take all of the new settings, or none.
    pub(crate) async fn run(mut self, running: Settings, apply: impl Fn(&Settings) -> Result<(), BoxError>) {
        let mut latest = running.clone();
        let mut last_error = None;
        loop {
            let is_retry = !self.changed(&latest, last_error.is_some()).await;
            (self.applied, self.others) = (version(&self.path), others(&latest.config, &self.path));
            let result = tokio::task::block_in_place(|| {
                let settings = Settings::load(&self.path)?;
                apply(&settings)?;
                Ok::<_, BoxError>(settings)
            });
            let error = result.as_ref().err().map(ToString::to_string);
            if is_retry && error == last_error {
                continue;
            }
            last_error = error;
            metrics::counter!("weir_reloads_total", "result" => if result.is_ok() { "ok" } else { "error" })
                .increment(1);
            match result {
                Ok(settings) => {
                    for setting in settings.need_restart(&running) {
                        tracing::warn!(setting, "this setting has changed, and needs a restart to apply");
                    }
                    tracing::info!(file = %self.path.display(), "reloaded");
                    let (old, new) = (latest.names(), settings.names());
                    recorder::forget(&old.difference(&new).map(String::as_str).collect());
                    latest = settings;
                }
                Err(error) => tracing::error!(%error, "cannot reload; the old rules stay"),
            }
        }
    }

    /// Waits for a signal, or until a new version has stayed the same for two looks. A file that is half written could
    /// otherwise load, with half of its limits. If it `has_failed`, it also ends after a while, and then gives `false`.
    async fn changed(&mut self, latest: &Settings, has_failed: bool) -> bool {
        let applied = (self.applied, self.others.clone());
        let mut seen = applied.clone();
        let mut polls = 0;
        while timeout(POLL_INTERVAL, self.hangup.recv()).await.is_err() {
            let before =
                std::mem::replace(&mut seen, (version(&self.path), others(&latest.config, &self.path)));
            polls += u32::from(has_failed);
            if seen == before && (seen != applied || polls >= POLLS_TO_RETRY) {
                return seen != applied;
            }
        }
        true
    }
}

#[cfg_attr(not(feature = "envoy"), allow(unused_variables))]
fn others(config: &Config, file: &Path) -> Vec<(PathBuf, Version)> {
    #[cfg(feature = "envoy")]
    return crate::frontends::envoy::files(config, file)
        .into_iter()
        .map(|path| (path.clone(), version(&path)))
        .collect();
    #[cfg(not(feature = "envoy"))]
    Vec::new()
}

fn version(path: &Path) -> Version {
    let file = std::fs::metadata(path).ok()?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}
