//! One limiter's snapshot of the overrides, and how it is kept current.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use redis::Cmd;
use tokio::sync::Mutex;

use super::{
    snapshot::{Entry, NamedBlock, Snapshot},
    stored::{Stored, VersionPoll},
};
use crate::{
    limiter::remote::Remote,
    model::{Charge, Clock, StoreError},
};

/// A block with no more than this left may have been removed as over, by a clock that is a little ahead.
const CLOCKS_APART_MS: u64 = 1000;

pub(crate) struct Overrides {
    pub(crate) snapshot: ArcSwap<Snapshot>,
    /// The lock keeps an older read from replacing a newer one. In memory there is only the snapshot.
    redis: Option<(Arc<Remote>, Mutex<Stored>)>,
    clock: Clock,
    /// Whether the snapshot has any. Usually it has none, and then requests skip it.
    has_any: AtomicBool,
    has_blocks: AtomicBool,
    /// Orders the changes to a snapshot in memory.
    writing: parking_lot::Mutex<()>,
}

impl Overrides {
    pub(crate) fn new(remote: Option<Arc<Remote>>, clock: Clock) -> Self {
        Self {
            snapshot: ArcSwap::default(),
            redis: remote.map(|remote| (remote.clone(), Mutex::new(Stored::new(&remote.store)))),
            clock,
            has_any: AtomicBool::new(false),
            has_blocks: AtomicBool::new(false),
            writing: parking_lot::Mutex::default(),
        }
    }

    /// The charge under its key's override, if that changes it.
    #[inline]
    pub(crate) fn apply(&self, charge: &Charge) -> Option<Charge> {
        if !self.has_any.load(Relaxed) {
            return None;
        }
        self.snapshot.load().apply(charge, || self.clock.wall_ms())
    }

    /// Adds a command to a pipeline, whose reply shows whether the snapshot is current.
    pub(crate) fn start_poll(&self, prefix: &str, commands: &mut Vec<Cmd>) -> VersionPoll {
        VersionPoll::start(prefix, self.snapshot.load().version.clone(), commands)
    }

    /// Whether Redis had any overrides when they were last read.
    pub(crate) async fn are_stored(&self) -> bool {
        let Some((_, stored)) = &self.redis else { return false };
        stored.lock().await.exists
    }

    /// For how many milliseconds an operator has blocked the charge's key. Usually that is 0.
    #[inline]
    pub(crate) fn blocked_for(&self, charge: &Charge) -> u64 {
        if !self.has_blocks.load(Relaxed) {
            return 0;
        }
        let snapshot = self.snapshot.load();
        snapshot.block(charge.limit.name(), &charge.key).map_or(0, |block| block.left(self.clock.wall_ms()))
    }

    /// Brings the snapshot up to date.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        let Some((remote, stored)) = &self.redis else { return Ok(()) };
        let mut stored = stored.lock().await;
        let known = self.snapshot.load_full();
        let now = self.clock.wall_ms();
        if stored.version(&remote.store).await? == known.version {
            return Ok(());
        }
        let mut snapshot = stored.read(&remote.store).await?;
        let live = |snapshot: &Snapshot| snapshot.overrides().filter(|one| one.is_live(now)).count();
        match (&snapshot.version, live(&known)) {
            (None, lost @ 1..) => tracing::warn!(
                lost,
                "Redis has lost its live overrides, so they no longer apply; set them again"
            ),
            _ => tracing::info!(live = live(&snapshot), "the live overrides have changed"),
        }
        let is_lost =
            |block: &&NamedBlock| block.left(now) > 0 && snapshot.block(&block.limit, &block.key).is_none();
        let lost = Vec::from_iter(known.blocks().filter(is_lost).cloned());
        if !lost.is_empty() {
            let still_holding = lost.iter().cloned().map(Entry::Block);
            snapshot =
                Snapshot::new(snapshot.version.clone(), snapshot.entries().cloned().chain(still_holding));
        }
        self.note(&snapshot);
        self.snapshot.store(Arc::new(snapshot));

        for block in lost.into_iter().filter(|block| block.left(now) > CLOCKS_APART_MS) {
            // It goes on holding here, and is tried again at the next change.
            if let Err(error) = stored.put_back(&remote.store, &Entry::Block(block)).await {
                tracing::warn!(%error, "Redis has lost some blocks, and they cannot be put back");
                break;
            }
        }
        Ok(())
    }

    /// Like `refresh`, for a caller that may be one of many. It only takes the lock if something has changed.
    pub(crate) async fn refresh_if_changed(&self) -> Result<(), StoreError> {
        let Some((remote, _)) = &self.redis else { return Ok(()) };
        let known = self.snapshot.load().version.clone();
        let mut stored = Stored::new(&remote.store);
        stored.exists = known.is_some();
        if stored.version(&remote.store).await? == known { Ok(()) } else { self.refresh().await }
    }

    /// Sets `new` in place of its key's entry, and drops those that are long over.
    pub(crate) async fn write(&self, new: Entry) -> Result<(), StoreError> {
        let now = self.clock.wall_ms();
        let Some((remote, stored)) = &self.redis else {
            let _one_at_a_time = self.writing.lock();
            let old = self.snapshot.load();
            let kept = old.entries().filter(|one| !one.is_forgotten(now) && !new.replaces(one));
            let snapshot = Snapshot::new(None, kept.chain([&new]).cloned());
            self.note(&snapshot);
            self.snapshot.store(Arc::new(snapshot));
            return Ok(());
        };
        let stored = stored.lock().await;
        for old in self.snapshot.load_full().entries().filter(|one| one.is_forgotten(now)) {
            stored.forget(&remote.store, old, now).await?;
        }
        stored.write(&remote.store, &new).await?;
        drop(stored);
        self.refresh().await
    }

    fn note(&self, snapshot: &Snapshot) {
        self.has_any.store(snapshot.overrides().next().is_some(), Relaxed);
        self.has_blocks.store(snapshot.blocks().any(|block| !block.is_lifted), Relaxed);
    }
}
