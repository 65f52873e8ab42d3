//! The task that reads keys again, claims events and calls the hook, until each event has been announced.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Semaphore, task::AbortHandle, time::sleep};

use super::{
    claim::{CLAIM_TIME, Claim, Claims},
    event::Threshold,
    hook::Hook,
};
use crate::{
    limiter::{
        remote::Remote,
        threshold_watch::{ThresholdWatch, Work},
    },
    model::{Charge, StoreErrorKind},
    observe::LogInterval,
};

const MAX_READS: usize = 64;
const MAX_HOOK_CALLS: usize = 16;
/// Any more wait in the threshold watch, which bounds them too.
const MAX_JOBS: usize = 10_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_HOOK_PAUSE: Duration = Duration::from_secs(60);
/// How often the outbox is read, and a claim is renewed or asked for again.
const POLL_INTERVAL: Duration = Duration::from_secs(CLAIM_TIME.as_secs() / 3);

/// Dropping this ends the task.
pub(in crate::limiter) struct Announcer {
    jobs: Arc<Jobs>,
    task: Mutex<Option<AbortHandle>>,
}

struct Jobs {
    is_running: AtomicBool,
    watch: Arc<ThresholdWatch>,
    /// In memory there is only this instance, so nothing needs to be read again or claimed.
    redis: Option<(Arc<Remote>, Claims)>,
    hook: Hook,
    hook_calls: Semaphore,
    reads: AtomicUsize,
    /// The ids of the events that have a job.
    open: Mutex<BTreeSet<String>>,
    warning: LogInterval,
}

/// Runs its function when it is dropped, so also if the task ends with its runtime.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Announcer {
    pub(in crate::limiter) fn start(
        hook: Hook,
        watch: Arc<ThresholdWatch>,
        remote: Option<Arc<Remote>>,
    ) -> Self {
        let jobs = Jobs {
            is_running: AtomicBool::new(false),
            watch,
            redis: remote.map(|remote| (remote.clone(), Claims::new(remote))),
            hook,
            hook_calls: Semaphore::new(MAX_HOOK_CALLS),
            reads: AtomicUsize::new(0),
            open: Mutex::default(),
            warning: LogInterval::new(),
        };
        let announcer = Self { jobs: Arc::new(jobs), task: Mutex::default() };
        announcer.keep_running();
        announcer
    }

    /// A limiter can be made outside a runtime, and its runtime can end.
    #[inline]
    pub(in crate::limiter) fn keep_running(&self) {
        if !self.jobs.is_running.load(Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !self.jobs.is_running.swap(true, Relaxed)
        {
            let (jobs, stopped) = (self.jobs.clone(), self.jobs.clone());
            let running = OnDrop(move || stopped.is_running.store(false, Relaxed));
            let task = runtime.spawn(async move {
                let _running = running;
                jobs.run().await;
            });
            *self.task.lock() = Some(task.abort_handle());
        }
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.task.lock().iter().for_each(AbortHandle::abort);
    }
}

impl Jobs {
    async fn run(&self) {
        let mut jobs = FuturesUnordered::new();
        let mut outbox = self.read_outbox().boxed();
        loop {
            while jobs.len() < MAX_JOBS
                && let Some(work) = self.watch.take_work(self.reads.load(Relaxed) < MAX_READS)
            {
                jobs.push(self.start(work));
            }
            tokio::select! {
                biased;
                Some(()) = jobs.next() => {}
                () = self.watch.has_work.notified() => {}
                events = &mut outbox => {
                    jobs.extend(events.into_iter().map(|event| self.announce(event, ()).boxed()));
                    outbox = self.read_outbox().boxed();
                }
            }
        }
    }

    fn start(&self, work: Work) -> BoxFuture<'_, ()> {
        let pending = OnDrop(|| self.watch.finish());
        match work {
            Work::Announce(reached) => self.announce(Threshold::of(reached), pending).boxed(),
            Work::Read(charge) => {
                self.reads.fetch_add(1, Relaxed);
                let reading = OnDrop(|| _ = self.reads.fetch_sub(1, Relaxed));
                self.read(charge).map(|()| drop((pending, reading))).boxed()
            }
        }
    }

    /// Reads a key once Redis has all of this instance's settlements for it.
    async fn read(&self, charge: Charge) {
        let Some((remote, _)) = &self.redis else { return };
        loop {
            match remote.read_when_sent(&charge).await {
                Ok(reading) => return self.watch.note_usage(&charge, &reading),
                Err(error) if error.kind() == StoreErrorKind::BadKey => return,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn read_outbox(&self) -> Vec<Threshold> {
        let Some((_, claims)) = &self.redis else { return std::future::pending().await };
        sleep(POLL_INTERVAL).await;
        if !self.hook.is_in_use.load(Relaxed) {
            return Vec::new();
        }
        // An outage has log lines of its own.
        claims.outbox().await.unwrap_or_default()
    }

    /// `pending` is dropped once a flush need not wait: the event is announced, or other instances can find it.
    async fn announce(&self, event: Threshold, pending: impl Send) {
        if !self.open.lock().insert(event.id().to_owned()) {
            return;
        }
        let _open = OnDrop(|| _ = self.open.lock().remove(event.id()));
        let mut pending = Some(pending);
        let Some((_, claims)) = &self.redis else {
            return self.call_hook(&event, || drop(pending.take())).await;
        };
        loop {
            match claims.claim(&event).await {
                Ok(Claim::Done) => return,
                Ok(Claim::Ours) => break,
                Ok(Claim::Theirs) => {
                    pending = None;
                    sleep(POLL_INTERVAL).await;
                }
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
        // The calls go on even if the claim is lost in an outage. At worst the event is announced twice, with one id.
        tokio::select! {
            biased;
            () = self.call_hook(&event, || drop(pending.take())) => {}
            () = keep_claim(claims, &event) => {}
        }
        while claims.mark_done(&event).await.is_err() {
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Calls the hook until it succeeds.
    async fn call_hook(&self, event: &Threshold, mut on_failure: impl FnMut() + Send) {
        let (id, limit, key) = (event.id(), event.limit().name(), event.key());
        tracing::info!(id, limit, %key, percent = event.percent(), used = event.used(), "a key has reached a threshold");
        let mut pause = RETRY_INTERVAL;
        loop {
            let permit = self.hook_calls.acquire().await;
            let Some(cause) = self.hook.call(event.clone()).await else { return };
            drop(permit);
            on_failure();
            if self.warning.is_due() {
                tracing::warn!(id, cause, "the hook for a threshold has failed, and is called again");
            }
            sleep(pause).await;
            pause = MAX_HOOK_PAUSE.min(2 * pause);
        }
    }
}

/// Renews a claim for as long as it is polled.
async fn keep_claim(claims: &Claims, event: &Threshold) {
    loop {
        sleep(POLL_INTERVAL).await;
        let _ = claims.claim(event).await;
    }
}
