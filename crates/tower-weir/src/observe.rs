//! Metrics, and a brake on repeated log lines. Nothing here is ever labelled by identity.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::StoreError;

/// What became of one limit in one request.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Allowed,
    AllowedLocally,
    Denied,
    DeniedLocally,
    FailedOpen,
    FailedClosed,
    NotCharged,
    /// A shadow limit was not asked, because too much background work was waiting.
    Dropped,
}

const OUTCOMES: [&str; 8] = [
    "allowed",
    "allowed_locally",
    "denied",
    "denied_locally",
    "failed_open",
    "failed_closed",
    "not_charged",
    "dropped",
];

impl Outcome {
    pub(crate) fn label(self) -> &'static str {
        OUTCOMES[self as usize]
    }
}

/// Counts one limit's decisions. It keeps the metric keys, which are costly to make for each request.
pub(crate) struct Decisions {
    limit: String,
    #[cfg(feature = "metrics")]
    keys: [[std::sync::OnceLock<Box<metrics::Key>>; OUTCOMES.len()]; 2],
}

impl Decisions {
    pub(crate) fn new(limit: &str) -> Self {
        Self {
            limit: limit.to_owned(),
            #[cfg(feature = "metrics")]
            keys: Default::default(),
        }
    }

    /// The limit's name.
    pub(crate) fn limit(&self) -> &str {
        &self.limit
    }

    pub(crate) fn count(&self, shadow: bool, outcome: Outcome) {
        #[cfg(feature = "metrics")]
        {
            use metrics::{Key, Level, Metadata};
            static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));
            let key = self.keys[usize::from(shadow)][outcome as usize].get_or_init(|| {
                let mode = if shadow { "shadow" } else { "enforce" };
                let labels = [("limit", self.limit()), ("mode", mode), ("outcome", outcome.label())];
                let labels = labels.map(|(name, value)| metrics::Label::new(name, value.to_owned()));
                Box::new(Key::from_parts("weir_decisions_total", Vec::from(labels)))
            });
            metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(1);
        }
    }
}

pub(crate) fn store_error(error: &StoreError) {
    #[cfg(feature = "metrics")]
    metrics::counter!("weir_store_errors_total", "kind" => error.kind().label()).increment(1);
}

pub(crate) fn redis_call(requests: usize, took: Duration) {
    #[cfg(feature = "metrics")]
    {
        metrics::histogram!("weir_redis_batch_size").record(requests as f64);
        metrics::histogram!("weir_redis_call_seconds").record(took);
    }
}

pub(crate) fn breaker(server: &str, open: bool) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("weir_breaker_open", "server" => server.to_owned()).set(u8::from(open));
}

/// Lets one log line through every 30 seconds.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<Throttled>);

#[derive(Debug, Default)]
struct Throttled {
    last_line: Option<Instant>,
    events: u64,
}

impl Throttle {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Throttled { last_line: None, events: 0 }))
    }

    /// Counts an event. If a line is due, gives the number of events since the last one.
    pub(crate) fn due(&self) -> Option<u64> {
        let mut state = self.0.lock();
        state.events += 1;
        if state.last_line.is_some_and(|last| last.elapsed() < Duration::from_secs(30)) {
            return None;
        }
        state.last_line = Some(Instant::now());
        Some(std::mem::take(&mut state.events))
    }
}
