//! One limiter's snapshot of the overrides, and the task that keeps it current.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::sync::Mutex;

use super::{
    snapshot::{Override, Snapshot},
    stored::Stored,
};
use crate::{
    limiter::remote::Remote,
    model::{Charge, Clock, StoreError},
    observe::LogInterval,
    store::redis::Periodic,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Overrides {
    pub(crate) snapshot: ArcSwap<Snapshot>,
    /// The lock keeps an older read from replacing a newer one. In memory there is only the snapshot.
    redis: Option<(Arc<Remote>, Mutex<Stored>)>,
    clock: Clock,
    poller: Periodic,
    /// Whether the snapshot has any. Usually it has none, and then requests skip it.
    has_any: AtomicBool,
}

impl Overrides {
    pub(crate) fn start(remote: Option<Arc<Remote>>, clock: Clock) -> Arc<Self> {
        let redis = remote.map(|remote| (remote.clone(), Mutex::new(Stored::new(&remote.store))));
        let (snapshot, poller, has_any) = Default::default();
        let overrides = Arc::new(Self { snapshot, redis, clock, poller, has_any });
        overrides.keep_polling();
        overrides
    }

    #[inline]
    pub(crate) fn apply(self: &Arc<Self>, charges: &mut [Charge]) {
        self.keep_polling();
        if self.has_any.load(Relaxed) {
            let snapshot = self.snapshot.load();
            charges.iter_mut().for_each(|charge| snapshot.apply(charge, || self.clock.wall_ms()));
        }
    }

    #[inline]
    fn keep_polling(self: &Arc<Self>) {
        if let Some((remote, _)) = &self.redis {
            self.poller.ensure(&remote.store, || poll(Arc::downgrade(self)));
        }
    }

    /// Brings the snapshot up to date.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        let Some((remote, stored)) = &self.redis else { return Ok(()) };
        let mut stored = stored.lock().await;
        let known = self.snapshot.load_full();
        if stored.version(&remote.store).await? == known.version {
            return Ok(());
        }
        let snapshot = stored.read(&remote.store).await?;
        let live =
            |snapshot: &Snapshot| snapshot.all().filter(|one| one.is_live(self.clock.wall_ms())).count();
        match (&snapshot.version, live(&known)) {
            (None, lost @ 1..) => tracing::warn!(
                lost,
                "Redis has lost its live overrides, so they no longer apply; set them again"
            ),
            _ => tracing::info!(live = live(&snapshot), "the live overrides have changed"),
        }
        self.has_any.store(!snapshot.is_empty(), Relaxed);
        self.snapshot.store(Arc::new(snapshot));
        Ok(())
    }

    /// Sets `new` in place of its key's override, and drops those that are long over.
    pub(crate) async fn write(&self, new: Override) -> Result<(), StoreError> {
        let now = self.clock.wall_ms();
        let Some((remote, stored)) = &self.redis else {
            self.has_any.store(true, Relaxed);
            self.snapshot.rcu(|old| {
                let kept = old
                    .all()
                    .filter(|one| !one.is_forgotten(now) && (&one.limit, &one.key) != (&new.limit, &new.key));
                Snapshot::new(None, kept.chain([&new]).cloned())
            });
            return Ok(());
        };
        let stored = stored.lock().await;
        for old in self.snapshot.load_full().all().filter(|one| one.is_forgotten(now)) {
            stored.forget(&remote.store, old).await?;
        }
        stored.write(&remote.store, &new).await?;
        drop(stored);
        self.refresh().await
    }
}

/// Runs until the limiter is gone.
async fn poll(overrides: Weak<Overrides>) {
    let warning = LogInterval::new();
    while let Some(overrides) = overrides.upgrade() {
        // While there are none, a failure costs nothing, and an outage has log lines of its own.
        if let (Err(error), Some((_, stored))) = (overrides.refresh().await, &overrides.redis)
            && stored.lock().await.exists
            && warning.is_due()
        {
            tracing::warn!(%error, "cannot read the live overrides; those that are known still apply");
        }
        drop(overrides);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
