//! The limiter's periodic jobs, in one task: it polls each primary, catches up after an outage, and renews slots. The
//! store has tasks of its own, which send the calls and follow a Cluster or a Sentinel.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    overrides::Overrides,
    remote::Remote,
    slots::{BEAT_INTERVAL, Holdings},
};
use crate::{
    model::Key,
    observe::LogInterval,
    store::redis::{Background, Primary},
};

/// How often each primary is checked for lost data and for new overrides.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How soon the backlog is tried again when Redis is unavailable.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const BLOCKS_PER_CHECK: usize = 256;
/// Stands for a count of drivers while the task is not running.
const NOT_RUNNING: u64 = u64::MAX;

/// Dropping this ends the task.
pub(super) struct Maintenance {
    jobs: Arc<Jobs>,
    task: Background,
    /// How many drivers had started when the task was last known to run beside them.
    driver_starts: Arc<AtomicU64>,
}

struct Jobs {
    remote: Arc<Remote>,
    holdings: Arc<Holdings>,
    overrides: Option<Arc<Overrides>>,
    /// A poll has not been able to confirm that the known overrides are current.
    overrides_may_have_changed: Notify,
}

/// When a primary is next polled, and when its clock is next read for the slot heartbeat.
struct Schedule {
    is_running: bool,
    poll_at: Instant,
    beat_at: Instant,
}

impl Maintenance {
    pub(super) fn start(
        remote: Arc<Remote>,
        holdings: Arc<Holdings>,
        overrides: Option<Arc<Overrides>>,
    ) -> Self {
        let jobs = Arc::new(Jobs { remote, holdings, overrides, overrides_may_have_changed: Notify::new() });
        let maintenance =
            Self { jobs, task: Background::default(), driver_starts: Arc::new(AtomicU64::new(NOT_RUNNING)) };
        maintenance.keep_running();
        maintenance
    }

    /// A limiter can be made outside a runtime, and its runtime can end or stand still. So every call makes sure that the
    /// task runs, at the cost of two loads. The task follows the drivers when they move to another runtime.
    #[inline]
    pub(super) fn keep_running(&self) {
        if self.driver_starts.load(Relaxed) != self.jobs.remote.store.driver_starts() {
            self.restart();
        }
    }

    #[cold]
    fn restart(&self) {
        struct Running(Arc<AtomicU64>);

        impl Drop for Running {
            fn drop(&mut self) {
                self.0.store(NOT_RUNNING, Relaxed);
            }
        }

        let store = &self.jobs.remote.store;
        let driver_starts = store.driver_starts();
        let has_driver_moved = self.driver_starts.load(Relaxed) != NOT_RUNNING;
        let drivers_runtime = store.runtime().filter(|_| has_driver_moved);
        let Some(runtime) = drivers_runtime.or_else(|| Handle::try_current().ok()) else { return };
        let task = || {
            let running = Running(self.driver_starts.clone());
            let jobs = self.jobs.clone();
            async move {
                let _running = running;
                jobs.run().await;
            }
        };
        self.driver_starts.store(driver_starts, Relaxed);
        if has_driver_moved {
            self.task.move_to(&runtime, task);
        } else {
            let _ = self.task.ensure(task);
        }
    }
}

impl Drop for Maintenance {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Jobs {
    /// The jobs run concurrently, so that a shard that hangs one of them does not hold up the others.
    async fn run(&self) {
        tokio::join!(
            biased;
            self.poll_primaries(),
            self.read_overrides(),
            self.catch_up(),
            self.check_blocks(),
            self.count_callers(),
            self.holdings.keep_renewing(),
        );
    }

    async fn poll_primaries(&self) {
        let mut schedules = BTreeMap::<String, Schedule>::new();
        let mut polls = FuturesUnordered::new();
        loop {
            let now = Instant::now();
            let primaries = self.remote.store.primaries();
            schedules.retain(|name, _| primaries.iter().any(|primary| primary.name() == name));
            // Reading the overrides also finds the primaries of a Cluster or a Sentinel.
            if primaries.is_empty() {
                self.overrides_may_have_changed.notify_one();
            }
            let mut wake_at = now + BEAT_INTERVAL;
            for primary in primaries {
                let new = Schedule { is_running: false, poll_at: now, beat_at: now };
                let schedule = schedules.entry(primary.name().to_owned()).or_insert(new);
                let needs_beat = self.holdings.heartbeats.is_needed();
                let due_at =
                    if needs_beat { schedule.poll_at.min(schedule.beat_at) } else { schedule.poll_at };
                if schedule.is_running {
                    continue;
                }
                if now < due_at {
                    wake_at = wake_at.min(due_at);
                    continue;
                }
                let is_only_a_beat = now < schedule.poll_at;
                let poll_at = if is_only_a_beat { schedule.poll_at } else { now + POLL_INTERVAL };
                *schedule = Schedule { is_running: true, poll_at, beat_at: now + BEAT_INTERVAL };
                polls.push(async move {
                    self.poll(&primary, is_only_a_beat).await;
                    primary
                });
            }
            tokio::select! {
                biased;
                Some(primary) = polls.next() => {
                    schedules.entry(primary.name().to_owned()).and_modify(|schedule| schedule.is_running = false);
                }
                // The marker is written at once, so that a loss of the first counts is noticed too.
                first_write = timeout_at(wake_at, self.remote.first_write.notified()) => {
                    if first_write.is_ok() {
                        schedules.values_mut().for_each(|schedule| schedule.poll_at = now);
                    }
                }
            }
        }
    }

    /// Asks a primary for all that is due, in one pipeline. What fails here fails for requests too, and is reported there.
    async fn poll(&self, primary: &Primary, is_only_a_beat: bool) {
        let Remote { store, loss, clock, .. } = &*self.remote;
        let heartbeats = &self.holdings.heartbeats;
        let holds_overrides =
            store.known_primary_for(&Key::global()).is_none_or(|one| one.name() == primary.name());
        let overrides = self.overrides.as_ref().filter(|_| holds_overrides && !is_only_a_beat);
        let reads_time = heartbeats.is_needed();

        let mut commands = Vec::new();
        commands.extend(reads_time.then(|| primary.time_command(store.prefix(), clock)));
        let version = overrides.map(|overrides| overrides.start_poll(store.prefix(), &mut commands));
        let checks_loss = self.remote.has_written() && !is_only_a_beat;
        let check = checks_loss.then(|| loss.start_check(primary, &mut commands));
        if commands.is_empty() {
            return;
        }

        heartbeats.note_poll(primary);
        let Ok(mut replies) = primary.query_all(commands).await else {
            heartbeats.note_failure(primary);
            if version.is_some() {
                self.overrides_may_have_changed.notify_one();
            }
            return;
        };
        match reads_time.then(|| replies.take_time_ms(clock)) {
            Some(None) => heartbeats.note_failure(primary),
            time => heartbeats.note_reply(primary, time.flatten()),
        }
        if version.is_some_and(|version| !version.is_confirmed_by(&mut replies)) {
            self.overrides_may_have_changed.notify_one();
        }
        if let Some(check) = check {
            let _ = loss.finish_check(primary, check, &mut replies).await;
        }
    }

    async fn read_overrides(&self) {
        let Some(overrides) = &self.overrides else { return };
        let warning = LogInterval::new();
        loop {
            self.overrides_may_have_changed.notified().await;
            // While there are none, a failure costs nothing, and an outage has log lines of its own.
            if let Err(error) = overrides.refresh().await
                && overrides.are_stored().await
                && warning.is_due()
            {
                tracing::warn!(%error, "cannot read the live overrides; those that are known still apply");
            }
        }
    }

    async fn catch_up(&self) {
        loop {
            if !self.remote.catch_up().await {
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    async fn check_blocks(&self) {
        loop {
            sleep(POLL_INTERVAL).await;
            if self.remote.has_written() {
                self.remote.block_checks.check_known(BLOCKS_PER_CHECK).await;
            }
        }
    }

    async fn count_callers(&self) {
        let Remote { callers, store, .. } = &*self.remote;
        loop {
            callers.renew(store).await;
            let _ = timeout(POLL_INTERVAL, callers.has_new_limit.notified()).await;
        }
    }
}
