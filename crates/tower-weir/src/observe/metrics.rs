//! Metrics. Nothing here is ever labelled by identity.

#![cfg_attr(not(feature = "metrics"), allow(unused_imports, unused_variables))]

use std::time::Duration;

use crate::model::{Limit, StoreError, StoreErrorKind};

/// What became of one limit in one request.
#[derive(Clone, Copy, PartialEq, Eq)]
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

impl Outcome {
    const ALL: [Self; 8] = [
        Self::Allowed,
        Self::AllowedLocally,
        Self::Denied,
        Self::DeniedLocally,
        Self::FailedOpen,
        Self::FailedClosed,
        Self::NotCharged,
        Self::Dropped,
    ];

    pub(crate) fn denies(self) -> bool {
        matches!(self, Self::Denied | Self::DeniedLocally | Self::FailedClosed)
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::AllowedLocally => "allowed_locally",
            Self::Denied => "denied",
            Self::DeniedLocally => "denied_locally",
            Self::FailedOpen => "failed_open",
            Self::FailedClosed => "failed_closed",
            Self::NotCharged => "not_charged",
            Self::Dropped => "dropped",
        }
    }
}

/// Runs `work` with no recorder, for traffic that is made up.
pub(crate) fn muted<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(feature = "metrics")]
    return metrics::with_local_recorder(&metrics::NoopRecorder, work);
    #[cfg(not(feature = "metrics"))]
    work()
}

pub(crate) fn decision(limit: &Limit, shadow: bool, outcome: Outcome) {
    add_decisions(limit, shadow, outcome, 1);
}

/// Makes a limit's series exist. An alert on a counter's increase misses one that starts at 1.
pub(crate) fn start_decisions_at_zero(limit: &Limit, shadow: bool) {
    for outcome in Outcome::ALL.into_iter().filter(|outcome| shadow || *outcome != Outcome::Dropped) {
        add_decisions(limit, shadow, outcome, 0);
    }
}

fn add_decisions(limit: &Limit, shadow: bool, outcome: Outcome, count: u64) {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Key, Level, Metadata};
        static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));
        let key = limit.metric_keys()[2 * outcome as usize + usize::from(shadow)].get_or_init(|| {
            let mode = if shadow { "shadow" } else { "enforce" };
            let labels = [("limit", limit.name()), ("mode", mode), ("outcome", outcome.label())];
            let labels = labels.map(|(name, value)| metrics::Label::new(name, value.to_owned()));
            Box::new(Key::from_parts("weir_decisions_total", Vec::from(labels)))
        });
        metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(count);
    }
}

/// Describes the metrics, and makes the series exist that no limit's name is part of.
pub(crate) fn start_at_zero(reasons: impl Iterator<Item = &'static str>) {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram};
        describe_counter!("weir_decisions_total", "Decisions, one for each limit of each request.");
        describe_counter!(
            "weir_uncounted_total",
            "What passed without being counted in its store, by reason."
        );
        describe_counter!("weir_store_errors_total", "Calls to Redis, and lookups, that failed.");
        describe_counter!(
            "weir_settlements_lost_total",
            "Settlements, refunds and usage from an outage that were given up."
        );
        describe_counter!("weir_key_fallbacks_total", "Requests that lacked their rule's key.");
        describe_gauge!("weir_breaker_open", "1 while a Redis server is in an outage.");
        describe_gauge!("weir_backlog", "Counters whose usage from an outage has not reached Redis yet.");
        describe_histogram!("weir_redis_call_seconds", Unit::Seconds, "Round trips to Redis.");
        describe_histogram!("weir_redis_batch_size", "Requests in one round trip to Redis.");

        counter!("weir_settlements_lost_total").increment(0);
        metrics::gauge!("weir_backlog").increment(0);
        for reason in reasons {
            counter!("weir_uncounted_total", "reason" => reason).increment(0);
        }
        for kind in StoreErrorKind::ALL {
            counter!("weir_store_errors_total", "kind" => kind.label()).increment(0);
        }
    }
}

pub(crate) fn uncounted(reason: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("weir_uncounted_total", "reason" => reason).increment(1);
}

pub(crate) fn settlement_lost() {
    #[cfg(feature = "metrics")]
    metrics::counter!("weir_settlements_lost_total").increment(1);
}

pub(crate) fn key_fallbacks(limit: &str, requests: u64) {
    #[cfg(feature = "metrics")]
    metrics::counter!("weir_key_fallbacks_total", "limit" => limit.to_owned()).increment(requests);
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

/// Several limiters can share the gauge, so each adds only its own `change`.
pub(crate) fn backlog(change: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("weir_backlog").increment(change);
}

pub(crate) fn breaker(server: &str, open: bool) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("weir_breaker_open", "server" => server.to_owned()).set(u8::from(open));
}
