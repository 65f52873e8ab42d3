//! Adds this instance's tally to the fleet's activity.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use redis::cmd;
use tokio::{
    sync::Mutex,
    time::{Instant, MissedTickBehavior, interval_at},
};

use super::{
    rings::{RINGS, Ring, instances_name},
    summary::{Summary, encode},
    tally::Tally,
};
use crate::{
    limiter::remote::Remote,
    model::{Charge, Clock, Key, StoreError, key, random},
    observe::{Outcome, Problems},
    store::redis::ServerState,
};

/// How often an instance that has traffic publishes its activity.
#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
pub const PUBLISH_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_MS: u64 = PUBLISH_INTERVAL.as_millis() as u64;
/// In an outage, so many reports wait for Redis. After the first few, each covers a minute, so they reach back an hour.
const MAX_QUEUED: usize = 72;
const FINE_REPORTS: usize = 12;
const COARSE_REPORT_MS: u64 = 60_000;

pub(in crate::limiter) struct Publisher {
    tally: Tally,
    pub(super) remote: Option<Arc<Remote>>,
    pub(super) clock: Clock,
    problems: Arc<Problems>,
    id: u64,
    /// The lock is held while a report is sent, so that reports arrive in order.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    queue: VecDeque<Report>,
    reports_made: u64,
    /// When the tally was last taken, by the steady clock.
    taken_at: u64,
    /// How far the store's clock is ahead of the steady clock.
    clock_offset: i64,
    /// For a limiter in memory, each bucket's start and summary, by its ring and its index there.
    pub(super) buckets: BTreeMap<(Ring, u64), (u64, Summary)>,
}

struct Report {
    number: u64,
    /// The time to which its decisions are put down, by the steady clock.
    at: u64,
    summary: Summary,
}

impl Publisher {
    pub(in crate::limiter) fn new(
        remote: Option<Arc<Remote>>,
        clock: Clock,
        problems: Arc<Problems>,
    ) -> Self {
        let state = Mutex::new(State { taken_at: clock.steady_ms(), ..State::default() });
        Self { tally: Tally::default(), remote, clock, problems, id: random::unique_id(), state }
    }

    #[inline]
    pub(in crate::limiter) fn count(&self, charge: &Charge, outcome: Outcome, is_shadow: bool) {
        self.tally.add(charge, outcome, is_shadow);
    }

    pub(in crate::limiter) async fn keep_publishing(&self) {
        let mut ticks = interval_at(Instant::now() + PUBLISH_INTERVAL, PUBLISH_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            self.publish().await;
        }
    }

    /// Sends what has been counted. What Redis does not take is kept for the next call. An outage has log lines of its own.
    pub(in crate::limiter) async fn publish(&self) {
        let mut state = self.state.lock().await;
        self.queue_tally(&mut state);
        let State { queue, clock_offset, buckets, .. } = &mut *state;
        while let Some(report) = queue.front() {
            match &self.remote {
                Some(remote) if !self.send(remote, report, clock_offset).await.unwrap_or(false) => return,
                Some(_) => {}
                None => add_in_memory(buckets, report),
            }
            queue.pop_front();
        }
    }

    fn queue_tally(&self, state: &mut State) {
        let now = self.clock.steady_ms();
        let elapsed = now.saturating_sub(state.taken_at);
        if state.queue.len() >= FINE_REPORTS && elapsed < COARSE_REPORT_MS {
            return;
        }
        state.taken_at = now;
        let summary = self.tally.take();
        if summary.limits.is_empty() {
            return;
        }
        if state.queue.len() == MAX_QUEUED {
            state.queue.pop_front();
        }
        state.reports_made += 1;
        let at = now - elapsed.min(INTERVAL_MS) / 2;
        state.queue.push_back(Report { number: state.reports_made, at, summary });
    }

    /// Returns whether Redis has the report. The first try fails if this machine's clock differs from Redis's.
    async fn send(
        &self,
        remote: &Remote,
        report: &Report,
        clock_offset: &mut i64,
    ) -> Result<bool, StoreError> {
        for _ in 0..2 {
            let command = self.command(remote, report, *clock_offset);
            let (is_stored, now): (bool, i64) = remote.store.query(&Key::global(), &command).await?;
            *clock_offset = now.saturating_sub(self.clock.steady_ms() as i64);
            if is_stored {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn command(&self, remote: &Remote, report: &Report, clock_offset: i64) -> redis::Cmd {
        let prefix = remote.store.prefix();
        let now = self.clock.steady_ms().saturating_add_signed(clock_offset);
        let at = report.at.saturating_add_signed(clock_offset);
        let rings = Vec::from_iter(RINGS.into_iter().filter(|ring| ring.reaches(at, now)));

        let mut command = cmd("EVAL");
        command.arg(weir_lua::ACTIVITY).arg(1 + rings.len()).arg(instances_name(prefix));
        for ring in &rings {
            command.arg(ring.bucket_name(prefix, at));
        }
        command.arg(self.clock.supplied_ms().map_or(-1, |now| now as i64)).arg(now);
        command.arg(self.id).arg(report.number).arg(self.status());
        command.arg(encode(&report.summary.limits)).arg(encode(&report.summary.keys));
        for ring in &rings {
            command.arg(ring.start_of(at)).arg(ring.span_ms + ring.step_ms);
        }
        command
    }

    /// The instance's name, how much work it has pending, and then a word for each of its problems.
    pub(super) fn status(&self) -> String {
        let remote = self.remote.as_deref();
        let pending = remote.map_or(0, |remote| remote.local_state.pending());
        let mut words = vec![instance_name(), pending.to_string()];
        let servers = remote.map(|remote| remote.store.health()).unwrap_or_default();
        if servers.iter().any(|server| server.state() == ServerState::Down) {
            words.push("server_down".to_owned());
        }
        words.extend(self.problems.recent().iter().map(|problem| problem.reason().to_owned()));
        words.join(" ")
    }
}

fn add_in_memory(buckets: &mut BTreeMap<(Ring, u64), (u64, Summary)>, report: &Report) {
    for ring in RINGS {
        let start = ring.start_of(report.at);
        let bucket = buckets.entry((ring, ring.index_of(start))).or_default();
        if bucket.0 != start {
            *bucket = (start, Summary::default());
        }
        bucket.1.merge(&report.summary);
    }
}

/// The machine's name and the process's id, as one word.
fn instance_name() -> String {
    #[cfg(feature = "_simulation")]
    if crate::simulation::seed().is_some() {
        return "simulated".to_owned();
    }
    let host = gethostname::gethostname();
    format!("{}/{}", key::escape(&host.to_string_lossy()), std::process::id())
}
