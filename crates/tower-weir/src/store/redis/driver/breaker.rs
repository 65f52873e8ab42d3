//! The circuit breaker of one server, and the log lines of its outages.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    model::StoreError,
    observe::{LogInterval, metrics},
};

const FAILURES_TO_OPEN: u32 = 3;

pub(crate) struct Breaker {
    server: String,
    /// Whether `state` holds an outage, so that the usual request takes no lock.
    open: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many calls in a row have failed.
    failures: u32,
    outage: Option<Outage>,
    has_answered: bool,
    last_error: Option<StoreError>,
    last_recovery: Option<Instant>,
}

struct Outage {
    since: Instant,
    error: StoreError,
    skipped: u64,
    summary: LogInterval,
}

/// One Redis server, as this instance has last seen it. See [`Health`](crate::Health).
#[derive(Clone, Debug)]
pub struct ServerHealth {
    name: String,
    state: ServerState,
    last_error: Option<StoreError>,
    pub(crate) last_recovery: Option<Instant>,
}

/// Whether a Redis server is deciding requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ServerState {
    /// Nothing has been sent to it yet.
    Untried,
    /// It answered the latest call.
    Up,
    /// The latest call failed. Requests still go to it.
    Failing,
    /// It is in an outage. Requests follow their failure policy without waiting, while Weir probes it.
    Down,
}

impl ServerHealth {
    /// The server's address, as the log and the metrics have it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is deciding requests.
    pub fn state(&self) -> ServerState {
        self.state
    }

    /// The latest error, which stays after the server has recovered.
    pub fn last_error(&self) -> Option<&StoreError> {
        self.last_error.as_ref()
    }
}

impl Breaker {
    pub(crate) fn new(server: String) -> Self {
        metrics::breaker(&server, false);
        Self { server, open: AtomicBool::new(false), state: Mutex::default() }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Relaxed)
    }

    /// The latest error, during an outage.
    pub(super) fn outage(&self) -> Option<StoreError> {
        self.state.lock().outage.as_ref().map(|outage| outage.error.clone())
    }

    /// Lets a request pass, or gives it the outage's latest error.
    pub(crate) fn admit(&self) -> Result<(), StoreError> {
        if !self.is_open() {
            return Ok(());
        }
        let mut state = self.state.lock();
        let Some(outage) = &mut state.outage else { return Ok(()) };
        outage.skipped += 1;
        if outage.summary.is_due() {
            let seconds = outage.since.elapsed().as_secs();
            let requests = outage.skipped;
            tracing::warn!(server = %self.server, seconds, requests, error = %outage.error, "Redis is still unavailable");
        }
        Err(outage.error.clone())
    }

    /// Counts a failure, unless load or one key is to blame.
    pub(crate) fn failure(&self, error: &StoreError) {
        if !error.kind().blames_server() {
            return;
        }
        let mut state = self.state.lock();
        state.failures = state.failures.saturating_add(1);
        state.last_error = Some(error.clone());
        if let Some(outage) = &mut state.outage {
            outage.error = error.clone();
        } else if state.failures >= FAILURES_TO_OPEN {
            let summary = LogInterval::new();
            // The line below is the first, so the next is not due for a while.
            summary.is_due();
            state.outage = Some(Outage { since: Instant::now(), error: error.clone(), skipped: 0, summary });
            self.set_open(true);
            let kind = error.kind().label();
            tracing::error!(server = %self.server, kind, %error, "Redis is unavailable; failure policies apply");
        } else {
            tracing::debug!(server = %self.server, %error, "a Redis call failed");
        }
    }

    /// Ends a run of failures. It does not end an outage: a call that only reads succeeds on a
    /// replica too.
    pub(super) fn success(&self) {
        let mut state = self.state.lock();
        state.failures = 0;
        state.has_answered = true;
    }

    pub(crate) fn close(&self) {
        self.end_outage("Redis is available again");
    }

    pub(crate) fn health(&self) -> ServerHealth {
        let known = self.state.lock();
        let state = match *known {
            State { outage: Some(_), .. } => ServerState::Down,
            State { failures: 1.., .. } => ServerState::Failing,
            State { has_answered: true, .. } => ServerState::Up,
            _ => ServerState::Untried,
        };
        let name = self.server.clone();
        let last_error = known.last_error.clone();
        ServerHealth { name, state, last_error, last_recovery: known.last_recovery }
    }

    fn end_outage(&self, message: &str) {
        let mut state = self.state.lock();
        state.failures = 0;
        if let Some(outage) = state.outage.take() {
            state.has_answered = true;
            state.last_recovery = Some(Instant::now());
            self.set_open(false);
            let seconds = outage.since.elapsed().as_secs();
            let requests = outage.skipped;
            tracing::info!(server = %self.server, seconds, requests, "{message}");
        }
    }

    fn set_open(&self, open: bool) {
        self.open.store(open, Relaxed);
        metrics::breaker(&self.server, open);
    }
}

/// When a failed primary is replaced, its server is dropped. Its gauge must not say for ever that it is down.
impl Drop for Breaker {
    fn drop(&mut self) {
        self.end_outage("the unavailable Redis is no longer used");
    }
}
