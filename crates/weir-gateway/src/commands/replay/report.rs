//! The outcome for a terminal, and as JSON.

use serde_json::{Value, json};
use tower_weir::replay::LimitReport;

use super::outcome::{Outcome, Summary, summary, time};
use crate::commands::{note::line, plural::counted};

pub(super) fn text(outcome: &Outcome) -> String {
    let Outcome { requests, denied, skipped, .. } = outcome;
    let times = outcome
        .times
        .map(|(first, last)| format!(" from {} to {}", time(first), time(last)))
        .unwrap_or_default();
    let requests = counted(*requests, "request", "requests");
    let skipped = counted(*skipped, "line", "lines");
    let mut text = format!("{requests}{times}: {denied} would have been denied, {skipped} skipped\n");
    for report in &outcome.limits {
        let limit = &report.limit;
        let Summary { denied_keys, peaks: [p50, p99, max] } = summary(report);
        text += &format!(
            "\n{} ({}): {} denied, from {denied_keys} of {}\n",
            limit.name().escape_debug(),
            limit.quota(),
            report.denied,
            counted(report.keys.len(), "key", "keys")
        );
        text += &format!("  the keys' peaks in one period: p50 {p50}, p99 {p99}, max {max}\n");
        if denied_keys > 0 {
            text += "      denied   requests       peak  key\n";
        }
        for key in &report.keys[..denied_keys.min(10)] {
            text += &format!(
                "{:>12} {:>10} {:>10}  {}\n",
                key.denied,
                key.requests,
                key.peak,
                outcome.client(&key.key)
            );
        }
    }
    outcome.diagnostics.iter().fold(text + "\n", |text, note| text + &line(note))
}

pub(super) fn json(outcome: &Outcome) -> String {
    let limit = |report: &LimitReport| {
        let Summary { denied_keys, peaks: [p50, p99, max] } = summary(report);
        json!({
            "name": report.limit.name(), "keys": report.keys.len(), "denied": report.denied, "denied_keys": denied_keys,
            "peak": { "p50": p50, "p99": p99, "max": max },
        })
    };
    let limits = Value::from_iter(outcome.limits.iter().map(limit));
    format!("{}\n", json!({ "requests": outcome.requests, "skipped": outcome.skipped, "limits": limits }))
}
