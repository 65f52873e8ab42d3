//! Captures the metrics and the log lines that the checker judges. Both belong to one thread.

use std::{
    collections::BTreeMap,
    fmt,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::UNIX_EPOCH,
};

use metrics::{Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::layer::{Context, Layer};

use crate::model::{Counter, Name};

/// The reasons for which a failure policy decides.
const FAILURES: [&str; 6] = ["connection", "timeout", "out_of_memory", "server", "overloaded", "lookup"];

/// The metric `weir_uncounted_total`, by its reason. As the thread's recorder, it also keeps the decisions.
#[derive(Debug, Default)]
pub struct Uncounted(Mutex<BTreeMap<String, Arc<AtomicU64>>>, pub Arc<Decisions>);

/// The metric `weir_decisions_total`, by its limit, its mode and its outcome.
#[derive(Debug, Default)]
pub struct Decisions(Mutex<BTreeMap<Vec<String>, Arc<AtomicU64>>>);

impl Decisions {
    pub fn allowed(&self, limit: &str) -> u64 {
        self.sum(limit, |_, outcome| outcome.starts_with("allowed") || outcome == "failed_open")
    }

    pub fn refused(&self, limit: &str) -> u64 {
        self.sum(limit, |mode, outcome| {
            mode == "enforce" && (outcome.starts_with("denied") || outcome == "failed_closed")
        })
    }

    fn sum(&self, limit: &str, is_wanted: impl Fn(&str, &str) -> bool) -> u64 {
        let series = self.0.lock();
        let wanted =
            series.iter().filter(|(labels, _)| labels[0] == limit && is_wanted(&labels[1], &labels[2]));
        wanted.map(|(_, count)| count.load(Relaxed)).sum()
    }
}

impl Uncounted {
    pub fn by_policy(&self) -> u64 {
        self.sum(|reason| FAILURES.contains(&reason))
    }

    pub fn store_lost(&self) -> u64 {
        self.0.lock().get("store_lost").map_or(0, |count| count.load(Relaxed))
    }

    pub fn settlement_lost(&self) -> u64 {
        self.sum(|reason| reason == "settlement_lost")
    }

    /// Nothing in a run should raise any other reason.
    pub fn others(&self) -> u64 {
        self.sum(|_| true) - self.by_policy() - self.store_lost() - self.settlement_lost()
    }

    fn sum(&self, is_wanted: impl Fn(&str) -> bool) -> u64 {
        self.0
            .lock()
            .iter()
            .filter(|(reason, _)| is_wanted(reason))
            .map(|(_, count)| count.load(Relaxed))
            .sum()
    }
}

impl Recorder for Uncounted {
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> metrics::Counter {
        if key.name() == "weir_decisions_total" {
            let labels = key.labels().map(|label| label.value().to_owned()).collect();
            return self.1.0.lock().entry(labels).or_default().clone().into();
        }
        match key.labels().next().filter(|_| key.name() == "weir_uncounted_total") {
            Some(reason) => self.0.lock().entry(reason.value().to_owned()).or_default().clone().into(),
            None => metrics::Counter::noop(),
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }

    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}

/// Usage that an instance has given up and written to the log.
#[derive(Debug)]
pub struct LoggedUsage {
    pub id: String,
    pub counter: Counter,
    pub time: u64,
    pub units: i64,
    pub is_in_doubt: bool,
    /// Whether the instance went on, because it was only one call's result that it could not find out.
    pub is_unknown_result: bool,
}

/// Collects the log lines that have usage in them.
#[derive(Clone, Default)]
pub struct UsageLog(Arc<Mutex<Vec<LoggedUsage>>>);

impl UsageLog {
    /// The lines since this was last called.
    pub fn take(&self) -> Vec<LoggedUsage> {
        std::mem::take(&mut self.0.lock())
    }

    /// Runs `work`, and returns the lines that it writes itself.
    pub async fn capture(&self, work: impl Future<Output = ()>) -> Vec<LoggedUsage> {
        let mut work = pin!(work);
        let mut lines = Vec::new();
        let run = poll_fn(|cx| {
            let others = self.take();
            let progress = work.as_mut().poll(cx);
            lines.extend(std::mem::replace(&mut *self.0.lock(), others));
            progress
        });
        run.await;
        lines
    }
}

impl<S: Subscriber> Layer<S> for UsageLog {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = BTreeMap::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = fields.insert(field.name(), format!("{value:?}"))
        });
        let usage = || {
            let name = Name::parse(fields.get("limit")?.trim_matches('"'))?;
            let key = fields.get("key")?.strip_prefix("id:")?.parse().ok()?;
            let time = humantime::parse_rfc3339(fields.get("time")?).ok()?.duration_since(UNIX_EPOCH).ok()?;
            Some(LoggedUsage {
                id: fields.get("id")?.clone(),
                counter: Counter { name, key },
                time: time.as_millis() as u64,
                units: fields.get("units")?.parse().ok()?,
                is_in_doubt: fields.get("in_doubt")?.parse().ok()?,
                is_unknown_result: fields.get("cause")?.contains("got no answer"),
            })
        };
        self.0.lock().extend(usage());
    }
}
