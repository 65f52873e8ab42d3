//! Brings all pending work to Redis before the process exits.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{
    handle::Limiter,
    pending_usage::FlushError,
    remote::{LocalState, Remote},
};

/// Kubernetes kills a process 30 s after it has asked it to stop.
const BILLING_WAIT: Duration = Duration::from_secs(20);
const ACTIVITY_WAIT: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_millis(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

impl Limiter {
    /// Waits until all [pending work](crate::Health::owed) has reached Redis. Call it before the process exits.
    ///
    /// That is the usage and the blocks from an outage, settlements and refunds, the charges of shadow rules, freed slots, and
    /// the unspent part of every lease. Slots that are still held stay taken while the process lives, and are free half a second
    /// after it exits.
    ///
    /// If Redis is unavailable, it waits up to 20 s while a billing period has pending usage, and otherwise for one
    /// timeout. It then writes the usage that is left to the log, for `weir recover`.
    pub async fn flush(&self) {
        let Some(remote) = &self.engine().remote else { return };
        let start = Instant::now();
        let send =
            self.send_pending(|| start.elapsed() < BILLING_WAIT && remote.local_state.has_billing_usage());
        tokio::join!(biased; send, self.publish_activity());
        if let pending @ 1.. = self.engine().pending() {
            tracing::warn!(pending, "some pending work has not reached Redis");
            self.finish_tasks(remote).await;
            remote.while_paused(LocalState::log_pending_usage).await;
        }
    }

    /// Like [`flush`](Self::flush), but it waits for Redis for this `time`, whatever is pending.
    ///
    /// # Errors
    ///
    /// If something is left. The limiter goes on trying to send it, and logs the usage when its last clone is dropped.
    pub async fn flush_for(&self, time: Duration) -> Result<(), FlushError> {
        let _ = timeout(time, self.send_pending(|| true)).await;
        match (self.engine().pending(), &self.engine().remote) {
            (pending @ 1.., Some(remote)) => {
                Err(FlushError { pending, usage: remote.local_state.pending_usage() })
            }
            _ => Ok(()),
        }
    }

    /// Publishes the latest activity now. Nothing depends on that, so it waits only briefly.
    pub(crate) async fn publish_activity(&self) {
        if let Some(activity) = &self.engine().activity {
            let time = self.redis_store().map_or(ACTIVITY_WAIT, |store| store.timeout().min(ACTIVITY_WAIT));
            let _ = timeout(time, activity.publish()).await;
        }
    }

    /// Empties the backlog into the log, and returns how many sums of usage it had.
    #[cfg(feature = "toml")]
    pub(crate) async fn give_up(&self) -> usize {
        let Some(remote) = &self.engine().remote else { return 0 };
        self.finish_tasks(remote).await;
        remote.while_paused(LocalState::give_up).await
    }

    /// Lets leases end and calls time out, so that the backlog has what they leave. A lease takes two calls at most.
    async fn finish_tasks(&self, remote: &Remote) {
        let _flushing = self.engine().tasks.start_flush();
        let deadline = remote.store.deadline() + remote.store.timeout();
        while self.engine().tasks.pending() > 0 && Instant::now() <= deadline {
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Sends all that is pending. Once nothing has arrived for one timeout, it only goes on while it `keeps_waiting`.
    pub(crate) async fn send_pending(&self, keeps_waiting: impl Fn() -> bool) {
        let engine = self.engine();
        let (Some(remote), Some(holdings)) = (&engine.remote, &engine.slots.holdings) else { return };
        engine.keep_maintaining();
        let _flushing = engine.tasks.start_flush();
        holdings.prepare_to_leave();
        remote.local_state.stop_waiting_for_plans(true);

        let send = async {
            loop {
                if !tokio::join!(remote.catch_up(), holdings.renew_due()).0 {
                    sleep(RETRY_INTERVAL).await;
                }
            }
        };
        let wait = async {
            let mut fewest = usize::MAX;
            let mut deadline = remote.store.deadline();
            while let pending @ 1.. = engine.pending() {
                if pending < fewest {
                    fewest = pending;
                    deadline = remote.store.deadline();
                } else if Instant::now() > deadline && !keeps_waiting() {
                    return;
                }
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = wait => {}
            () = send => {}
        }
    }
}
