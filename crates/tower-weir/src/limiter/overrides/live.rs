//! One limiter's snapshot of the overrides, and how it is kept current.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use redis::Cmd;
use tokio::sync::Mutex;

use super::{
    clock::RedisClock,
    lost,
    snapshot::{Entry, KEPT_MS, Snapshot},
    stored::{Stored, VersionPoll, to_snapshot},
};
use crate::{
    limiter::remote::Remote,
    model::{Charge, Clock, StoreError, StoreErrorKind},
    store::{Listener, redis::Replies},
};

pub(crate) struct Overrides {
    pub(crate) snapshot: ArcSwap<Snapshot>,
    /// The lock keeps an older read from replacing a newer one. In memory there is only the snapshot.
    redis: Option<(Arc<Remote>, Mutex<Stored>)>,
    clock: RedisClock,
    /// Whether the snapshot has any. Usually it has none, and then requests skip it.
    has_any: AtomicBool,
    has_blocks: AtomicBool,
    /// How often Redis had lost data when the snapshot was last known to be current.
    losses: AtomicU64,
    /// Orders the changes to a snapshot in memory.
    writing: parking_lot::Mutex<()>,
}

impl Overrides {
    pub(crate) fn new(remote: Option<Arc<Remote>>, clock: Clock) -> Self {
        Self {
            snapshot: ArcSwap::default(),
            redis: remote.map(|remote| (remote.clone(), Mutex::new(Stored::new(&remote.store)))),
            clock: RedisClock::new(clock),
            has_any: AtomicBool::new(false),
            has_blocks: AtomicBool::new(false),
            losses: AtomicU64::new(0),
            writing: parking_lot::Mutex::default(),
        }
    }

    /// The time by which overrides and blocks end.
    pub(crate) fn now(&self) -> u64 {
        self.clock.now()
    }

    /// The same, for a change that is about to be made.
    pub(crate) async fn read_time(&self) -> Result<u64, StoreError> {
        if let Some((remote, _)) = &self.redis {
            self.clock.read(&remote.store).await?;
        }
        Ok(self.now())
    }

    /// The charge under its key's override, if that changes it.
    #[inline]
    pub(crate) fn apply(&self, charge: &Charge) -> Option<Charge> {
        if !self.has_any.load(Relaxed) {
            return None;
        }
        self.snapshot.load().apply(charge, || self.now())
    }

    /// Adds a command to a pipeline, whose reply shows whether the snapshot is current.
    pub(crate) fn start_poll(&self, prefix: &str, commands: &mut Vec<Cmd>) -> VersionPoll {
        let losses = self.redis.as_ref().map_or(0, |(remote, _)| remote.local_state.losses());
        VersionPoll::start(prefix, self.snapshot.load().version.clone(), losses, commands)
    }

    /// Takes in that reply, and returns whether the snapshot is current.
    pub(crate) fn finish_poll(&self, poll: &VersionPoll, replies: &mut Replies) -> bool {
        let is_current = poll.is_confirmed_by(replies);
        if is_current {
            self.losses.fetch_max(poll.losses, Relaxed);
        }
        is_current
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
        snapshot.block(charge.limit.name(), &charge.key).map_or(0, |block| block.left(self.now()))
    }

    /// Brings the snapshot up to date.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        let Some((remote, stored)) = &self.redis else { return Ok(()) };
        let mut stored = stored.lock().await;
        let known_version = self.snapshot.load().version.clone();
        let losses = remote.local_state.losses();
        if stored.version(&remote.store).await? == known_version {
            return Ok(());
        }
        self.clock.read(&remote.store).await?;
        let (version, mut fields) = stored.read(&remote.store).await?;
        let known_losses = self.losses.load(Relaxed);
        let lost = lost::find(remote, &stored, &fields, version.is_some(), known_losses, self.now()).await?;
        let revived = Vec::from_iter(lost.keys().filter(|field| fields.contains_key(*field)).cloned());
        fields.extend(lost.clone());
        // No stored version is empty, so the next poll reads the hash again, even if it could not be put back.
        self.set(to_snapshot(if lost.is_empty() { version.clone() } else { Some(String::new()) }, &fields));
        stored.known = fields;
        stored.has_unsaved = !lost.is_empty();
        self.losses.fetch_max(losses, Relaxed);
        // The loss of a change can only be noticed if the marker is raised after it.
        remote.local_state.traffic.start_writing();
        remote.local_state.traffic.note_write();

        if lost.is_empty() {
            let now = self.now();
            let live = self.snapshot.load().overrides().flat_map(|one| one.live_layers(now)).count();
            let blocks = self.snapshot.load().blocks().filter(|block| block.left(now) > 0).count();
            tracing::info!(live, blocks, "the live overrides have changed");
            return Ok(());
        }
        let count = lost.len();
        match lost::put_back(remote, &stored, lost, &revived, self.now()).await {
            Ok(()) => tracing::warn!(count, "Redis had lost live overrides or blocks, and they are put back"),
            Err(error) if error.kind() == StoreErrorKind::Auth => {
                tracing::warn!(count, %error, "Redis has lost live overrides or blocks; they still apply in this instance");
                // Trying again before the next change would not help.
                self.set(to_snapshot(version, &stored.known));
            }
            Err(error) => return Err(error),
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
        let now = self.now();
        let Some((remote, stored)) = &self.redis else {
            let _one_at_a_time = self.writing.lock();
            let old = self.snapshot.load();
            let kept = old.entries().filter(|one| !one.is_forgotten(now) && !new.replaces(one));
            self.set(Snapshot::new(None, kept.chain([&new]).cloned()));
            return Ok(());
        };
        let stored = stored.lock().await;
        let long_ago = now.saturating_sub(KEPT_MS);
        for old in self.snapshot.load_full().entries().filter(|one| one.is_forgotten(long_ago)) {
            stored.forget(&remote.store, old, long_ago).await?;
        }
        stored.write(&remote.store, &new, self.clock.supplied_ms()).await?;
        drop(stored);
        self.refresh().await
    }

    fn set(&self, snapshot: Snapshot) {
        self.has_any.store(snapshot.overrides().next().is_some(), Relaxed);
        self.has_blocks.store(snapshot.blocks().any(|block| !block.is_lifted), Relaxed);
        self.snapshot.store(Arc::new(snapshot));
    }
}
