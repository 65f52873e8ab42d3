//! Records the metrics. The Prometheus exporter never forgets a series, so the counters that are labelled with a limit's name
//! are kept apart, and are dropped when a reload removes the limit.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusRecorder, formatting::sanitize_label_value};
use metrics_util::registry::{AtomicStorage, Registry};
use parking_lot::Mutex;

static NAMED_COUNTERS: LazyLock<Registry<Key, AtomicStorage>> = LazyLock::new(Registry::atomic);
static DESCRIPTIONS: Mutex<BTreeMap<String, SharedString>> = Mutex::new(BTreeMap::new());

pub(super) struct Recorder(pub(super) PrometheusRecorder);

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, key: KeyName, unit: Option<Unit>, description: SharedString) {
        DESCRIPTIONS.lock().insert(key.as_str().to_owned(), description.clone());
        self.0.describe_counter(key, unit, description);
    }

    fn describe_gauge(&self, key: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_gauge(key, unit, description);
    }

    fn describe_histogram(&self, key: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_histogram(key, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        match name_in(key) {
            Some(_) => NAMED_COUNTERS.get_or_create_counter(key, |counter| counter.clone().into()),
            None => self.0.register_counter(key, metadata),
        }
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.0.register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.0.register_histogram(key, metadata)
    }
}

/// The limit, or Envoy's domain, that a series is about.
fn name_in(key: &Key) -> Option<&str> {
    key.labels().find(|label| matches!(label.key(), "limit" | "domain")).map(Label::value)
}

/// Drops the series of the limits and domains that have these `names`.
pub(super) fn forget(names: &HashSet<&str>) {
    NAMED_COUNTERS.retain_counters(|key, _| name_in(key).is_none_or(|name| !names.contains(name)));
}

/// The counters that the exporter does not have, in Prometheus's text format.
pub(super) fn render() -> String {
    let mut samples: BTreeMap<String, String> = BTreeMap::new();
    NAMED_COUNTERS.visit_counters(|key, counter| {
        let label = |label: &Label| format!("{}=\"{}\"", label.key(), sanitize_label_value(label.value()));
        let labels = Vec::from_iter(key.labels().map(label)).join(",");
        let line = format!("{}{{{labels}}} {}\n", key.name(), counter.load(Relaxed));
        samples.entry(key.name().to_owned()).or_default().push_str(&line);
    });
    let descriptions = DESCRIPTIONS.lock();
    let family = |(name, lines): (String, String)| {
        let help = descriptions.get(&name).map(|text| format!("# HELP {name} {text}\n"));
        format!("{}# TYPE {name} counter\n{lines}\n", help.unwrap_or_default())
    };
    samples.into_iter().map(family).collect()
}
