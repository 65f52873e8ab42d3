//! The limiter's periodic jobs, in one task: it polls each primary, resolves lost calls, catches up after an outage,
//! renews slots, and publishes activity. The store has tasks of its own, which send the calls and follow a Cluster or a Sentinel.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    activity::Publisher,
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
/// After this long without a request, an instance polls less often, as some hosts charge for each command.
const IDLE_AFTER: Duration = Duration::from_secs(10);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(5);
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
    activity: Option<Arc<Publisher>>,
    /// A poll has not been able to confirm that the known overrides are current.
    overrides_may_have_changed: Notify,
    is_idle: AtomicBool,
}

/// When a primary is next polled, and when its clock is next read for the slot heartbeat.
struct Schedule {
    is_running: bool,
    poll_at: Instant,
    beat_at: Instant,
    /// Whether this instance has written since it last raised the primary's marker, and when that can next be done.
    must_raise: bool,
    raise_at: Instant,
}

/// What one round trip to a primary is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Errand {
    Beat,
    Poll,
    PollAndRaise,
}

impl Schedule {
    fn new(now: Instant) -> Self {
        Self { is_running: false, poll_at: now, beat_at: now, must_raise: false, raise_at: now }
    }

    /// The first write after a pause raises the marker at once, so that its loss is noticed too.
    fn next_poll(&self, has_new_writes: bool) -> Instant {
        if self.must_raise || has_new_writes { self.poll_at.min(self.raise_at) } else { self.poll_at }
    }

    fn start(&mut self, now: Instant, poll_interval: Duration) -> Errand {
        self.is_running = true;
        self.beat_at = now + BEAT_INTERVAL;
        if now < self.next_poll(false) {
            return Errand::Beat;
        }
        self.poll_at = now + poll_interval;
        if !std::mem::take(&mut self.must_raise) {
            return Errand::Poll;
        }
        self.raise_at = now + POLL_INTERVAL;
        Errand::PollAndRaise
    }
}

impl Maintenance {
    pub(super) fn start(
        remote: Arc<Remote>,
        holdings: Arc<Holdings>,
        overrides: Option<Arc<Overrides>>,
        activity: Option<Arc<Publisher>>,
    ) -> Self {
        let jobs = Arc::new(Jobs {
            remote,
            holdings,
            overrides,
            activity,
            overrides_may_have_changed: Notify::new(),
            is_idle: AtomicBool::new(false),
        });
        let maintenance =
            Self { jobs, task: Background::default(), driver_starts: Arc::new(AtomicU64::new(NOT_RUNNING)) };
        maintenance.keep_running();
        maintenance
    }

    /// A limiter can be made outside a runtime, and its runtime can end or stand still. So every call makes sure that the
    /// task runs, at the cost of three loads. The task follows the drivers when they move to another runtime.
    #[inline]
    pub(super) fn keep_running(&self) {
        self.jobs.remote.local_state.traffic.note_request();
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
            self.remote.store.keep_resolving(),
            self.catch_up(),
            self.check_blocks(),
            self.count_callers(),
            self.holdings.keep_renewing(),
            OptionFuture::from(self.activity.as_deref().map(Publisher::keep_publishing)),
        );
    }

    async fn poll_primaries(&self) {
        let traffic = &self.remote.local_state.traffic;
        let mut schedules = BTreeMap::<String, Schedule>::new();
        let mut polls = FuturesUnordered::new();
        let mut last_request = Instant::now();
        loop {
            let now = Instant::now();
            if traffic.take_new_requests() || self.holdings.holds_any() {
                last_request = now;
            }
            if self.set_idle(now >= last_request + IDLE_AFTER) {
                schedules.values_mut().for_each(|schedule| schedule.poll_at = now);
            }

            let primaries = self.remote.store.primaries();
            schedules.retain(|name, _| primaries.iter().any(|primary| primary.name() == name));
            for primary in &primaries {
                schedules.entry(primary.name().to_owned()).or_insert_with(|| Schedule::new(now));
            }
            // Reading the overrides also finds the primaries of a Cluster or a Sentinel.
            if primaries.is_empty() {
                self.overrides_may_have_changed.notify_one();
            }
            let mut wake_at = now + BEAT_INTERVAL;
            for primary in primaries {
                if let Some(errand) = self.start_errand(&mut schedules, primary.name(), now, &mut wake_at) {
                    polls.push(async move { (self.poll(&primary, errand).await, primary) });
                }
            }
            tokio::select! {
                biased;
                Some((must_raise, primary)) = polls.next() => {
                    schedules.entry(primary.name().to_owned()).and_modify(|schedule| {
                        schedule.is_running = false;
                        schedule.must_raise |= must_raise;
                    });
                }
                _ = timeout_at(wake_at, traffic.changed.notified()) => {}
            }
        }
    }

    /// Starts what is due for the primary of this `name`. If nothing is, it brings `wake_at` forward to when something is.
    fn start_errand(
        &self,
        schedules: &mut BTreeMap<String, Schedule>,
        name: &str,
        now: Instant,
        wake_at: &mut Instant,
    ) -> Option<Errand> {
        let traffic = &self.remote.local_state.traffic;
        let schedule = schedules.get(name).filter(|schedule| !schedule.is_running)?;
        let poll_at = schedule.next_poll(traffic.has_new_writes());
        let due_at =
            if self.holdings.heartbeats.is_needed() { poll_at.min(schedule.beat_at) } else { poll_at };
        if now < due_at {
            *wake_at = due_at.min(*wake_at);
            return None;
        }
        if traffic.take_new_writes() {
            schedules.values_mut().for_each(|schedule| schedule.must_raise = true);
        }
        let interval = if self.is_idle.load(Relaxed) { IDLE_POLL_INTERVAL } else { POLL_INTERVAL };
        Some(schedules.get_mut(name)?.start(now, interval))
    }

    /// Returns whether the instance has just stopped being idle.
    fn set_idle(&self, is_idle: bool) -> bool {
        let was_idle = self.is_idle.swap(is_idle, Relaxed);
        if is_idle && !was_idle {
            self.holdings.heartbeats.stop();
            if self.overrides.is_some() {
                self.remote.local_state.traffic.fall_asleep();
            }
        }
        if !is_idle && self.remote.local_state.traffic.is_asleep() {
            self.overrides_may_have_changed.notify_one();
        }
        was_idle && !is_idle
    }

    /// Asks a primary for all that is due, in one pipeline. What fails here fails for requests too, and is reported there.
    /// Returns whether the marker still has to be raised.
    async fn poll(&self, primary: &Primary, errand: Errand) -> bool {
        let Remote { store, lifts, local_state, clock, .. } = &*self.remote;
        let heartbeats = &self.holdings.heartbeats;
        let holds_global =
            store.known_primary_for(&Key::global()).is_none_or(|one| one.name() == primary.name());
        let overrides = self.overrides.as_ref().filter(|_| holds_global && errand != Errand::Beat);
        let checks_loss = local_state.traffic.has_written() && errand != Errand::Beat;
        let raises = checks_loss && errand == Errand::PollAndRaise;
        let reads_time = heartbeats.is_needed();

        let mut commands = Vec::new();
        commands.extend(reads_time.then(|| primary.time_command(store.prefix(), clock)));
        let version = overrides.map(|overrides| overrides.start_poll(store.prefix(), &mut commands));
        let loss_check = checks_loss.then(|| primary.start_loss_check(raises, &mut commands));
        let lifts_poll = (checks_loss && holds_global).then(|| lifts.start_poll(&mut commands));
        if commands.is_empty() {
            return false;
        }

        heartbeats.note_poll(primary);
        let Ok(mut replies) = primary.query_all(commands).await else {
            heartbeats.note_failure(primary);
            if version.is_some() {
                self.overrides_may_have_changed.notify_one();
            }
            return raises;
        };
        match reads_time.then(|| replies.take_time_ms(clock)) {
            Some(None) => heartbeats.note_failure(primary),
            time => heartbeats.note_reply(primary, time.flatten()),
        }
        if overrides
            .zip(version)
            .is_some_and(|(overrides, version)| !overrides.finish_poll(&version, &mut replies))
        {
            self.overrides_may_have_changed.notify_one();
        }
        let has_marker = loss_check.is_some_and(|check| check.finish(&mut replies));
        if let Some(poll) = lifts_poll {
            lifts.finish_poll(&poll, &mut replies).await;
        }
        raises && !has_marker
    }

    async fn read_overrides(&self) {
        let Some(overrides) = &self.overrides else { return };
        let traffic = &self.remote.local_state.traffic;
        let warning = LogInterval::new();
        loop {
            self.overrides_may_have_changed.notified().await;
            let is_waking = traffic.is_asleep() && !self.is_idle.load(Relaxed);
            let result = overrides.refresh().await;
            if is_waking {
                traffic.finish_waking();
            }
            // While there are none, a failure costs nothing, and an outage has log lines of its own.
            if let Err(error) = result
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
            if self.remote.local_state.traffic.has_written() && !self.is_idle.load(Relaxed) {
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
