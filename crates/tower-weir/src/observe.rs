//! Metrics, and a brake on repeated log lines. Nothing here is ever labelled by identity.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{error::StoreError, limit::Limit};

pub(crate) fn decision(limit: &Limit, mode: &'static str, outcome: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("weir_decisions_total", "limit" => limit.shared_name(), "mode" => mode, "outcome" => outcome)
        .increment(1);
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
pub(crate) struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// Counts an event. If a line is due, gives the number of events since the last one.
    pub(crate) fn due(&self) -> Option<u64> {
        let (last, events) = &mut *self.0.lock();
        *events += 1;
        if last.is_some_and(|last| last.elapsed() < Duration::from_secs(30)) {
            return None;
        }
        *last = Some(Instant::now());
        Some(std::mem::take(events))
    }
}
