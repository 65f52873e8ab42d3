//! The circuit breaker of one server, and the log lines of its outages.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;

use crate::{
    error::StoreError,
    observe::{self, Throttle},
};

const FAILURES_TO_OPEN: u32 = 3;

pub(super) struct Breaker {
    server: String,
    /// Whether `state` holds an outage, so that the usual request takes no lock.
    open: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    failures: u32,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    error: StoreError,
    skipped: u64,
    summary: Throttle,
}

impl Breaker {
    pub(super) fn new(server: String) -> Self {
        observe::breaker(&server, false);
        Self { server, open: AtomicBool::new(false), state: Mutex::default() }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.load(Relaxed)
    }

    /// Lets a request pass, or gives it the outage's latest error.
    pub(super) fn admit(&self) -> Result<(), StoreError> {
        if !self.is_open() {
            return Ok(());
        }
        let mut state = self.state.lock();
        let Some(outage) = &mut state.outage else { return Ok(()) };
        outage.skipped += 1;
        if outage.summary.due().is_some() {
            let (seconds, requests) = (outage.since.elapsed().as_secs(), outage.skipped);
            tracing::warn!(server = %self.server, seconds, requests, error = %outage.error, "Redis is still unavailable");
        }
        Err(outage.error.clone())
    }

    /// Counts a failure, unless load or one key is to blame.
    pub(super) fn failure(&self, error: &StoreError) {
        if !error.kind().blames_server() {
            return;
        }
        let mut state = self.state.lock();
        state.failures = state.failures.saturating_add(1);
        if let Some(outage) = &mut state.outage {
            outage.error = error.clone();
        } else if state.failures >= FAILURES_TO_OPEN {
            let summary = Throttle::new();
            // The line below is the first, so the next is not due for a while.
            summary.due();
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
        self.state.lock().failures = 0;
    }

    pub(super) fn close(&self) {
        self.end_outage("Redis is available again");
    }

    fn end_outage(&self, message: &str) {
        let mut state = self.state.lock();
        if let Some(outage) = std::mem::take(&mut *state).outage {
            self.set_open(false);
            let (seconds, requests) = (outage.since.elapsed().as_secs(), outage.skipped);
            tracing::info!(server = %self.server, seconds, requests, "{message}");
        }
    }

    fn set_open(&self, open: bool) {
        self.open.store(open, Relaxed);
        observe::breaker(&self.server, open);
    }
}

/// When a failed primary is replaced, its server is dropped. Its gauge must not say for ever that it is down.
impl Drop for Breaker {
    fn drop(&mut self) {
        self.end_outage("the unavailable Redis is no longer used");
    }
}
