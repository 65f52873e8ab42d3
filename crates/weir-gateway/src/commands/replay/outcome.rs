//! All that a replay has found.

use std::time::Duration;

use foldhash::HashMap;
use tower_weir::{Algorithm, Diagnostic, Key, replay::LimitReport};

use super::merge::{Merge, WINDOW, WINDOW_BYTES};
use crate::commands::{note::new_note, plural::counted};

const MAX_SPANS: u64 = 160;

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) requests: u64,
    pub(super) denied: u64,
    pub(super) skipped: u64,
    pub(super) limits: Vec<LimitReport>,
    pub(super) diagnostics: Vec<Diagnostic>,
    /// The first and the last request's time, in milliseconds since the epoch.
    pub(super) times: Option<(u64, u64)>,
    /// The requests and denials in each span of time.
    pub(super) spans: Vec<(u64, u64)>,
    /// How often the spans have doubled in length, from one second.
    doublings: u32,
    late: u64,
    has_fractions: bool,
    names: HashMap<Key, String>,
}

/// One limit's figures. The peaks are the median, the 99th percentile and the highest.
pub(super) struct Summary {
    pub(super) denied_keys: usize,
    pub(super) peaks: [u64; 3],
}

impl Outcome {
    pub(super) fn count(&mut self, at: u64, is_admitted: bool) {
        let (first, last) = self.times.get_or_insert((at, at));
        self.late += u64::from(at < *last);
        *last = at.max(*last);
        let elapsed = *last - *first;
        while elapsed / self.span_ms() >= MAX_SPANS {
            self.doublings += 1;
            self.spans = self
                .spans
                .chunks(2)
                .map(|pair| pair.iter().fold((0, 0), |sum, span| (sum.0 + span.0, sum.1 + span.1)))
                .collect();
        }
        let index = (elapsed / self.span_ms()) as usize;
        let denied = u64::from(!is_admitted);
        self.spans.resize(index + 1, (0, 0));
        self.spans[index] = (self.spans[index].0 + 1, self.spans[index].1 + denied);
        (self.requests, self.denied) = (self.requests + 1, self.denied + denied);
        self.has_fractions |= !at.is_multiple_of(1000);
    }

    pub(super) fn span_ms(&self) -> u64 {
        1000 << self.doublings
    }

    pub(super) fn finish(&mut self, limits: Vec<LimitReport>, merge: Merge) {
        self.skipped = merge.sources.iter().map(|source| source.skipped).sum();
        if let Some(place) = merge.sources.iter().find_map(|source| source.first_skipped.as_ref()) {
            self.note(format!(
                "skipped lines that are no HTTP requests, or name no client: {}; the first is {place}",
                self.skipped
            ));
        }
        if self.requests == 0 {
            self.note("the log has no requests");
        }
        if limits.is_empty() {
            self.note(
                "the file has no [[limit]] to try; those of [envoy] need descriptors, which no log has",
            );
        }
        if self.late > 0 {
            let lines = counted(self.late, "line was", "lines were");
            self.note(format!(
                "{lines} over {WINDOW} places or {} MiB out of order, and so counted late; sort the log",
                WINDOW_BYTES >> 20
            ));
        }
        let has_requests = self.requests > 0;
        for LimitReport { limit, diagnostics, .. } in limits.iter().filter(|_| has_requests) {
            let name = limit.name();
            let quota = limit.quota();
            self.diagnostics.extend_from_slice(diagnostics);
            let is_short = quota.period() <= Duration::from_secs(1)
                && !quota.is_unlimited()
                && quota.algorithm() != Algorithm::Concurrent;
            if is_short && !self.has_fractions {
                self.note(format!(
                    "limit {name:?}: the log has only whole seconds, so a period this short is judged roughly"
                ));
            }
        }
        self.names = merge.reader.names.into_iter().map(|(name, address)| (Key::ip(address), name)).collect();
        self.limits = limits;
    }

    fn note(&mut self, text: impl std::fmt::Display) {
        self.diagnostics.push(new_note(text));
    }

    /// A key as `top` shows it, or the name by which the log gave its client.
    pub(super) fn client(&self, key: &Key) -> String {
        self.names.get(key).cloned().unwrap_or_else(|| key.to_string())
    }
}

pub(super) fn summary(limit: &LimitReport) -> Summary {
    let mut peaks = Vec::from_iter(limit.keys.iter().map(|key| key.peak));
    peaks.sort_unstable();
    let percentile = |percent: usize| {
        peaks.get((peaks.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0)
    };
    Summary {
        denied_keys: limit.keys.iter().filter(|key| key.denied > 0).count(),
        peaks: [50, 99, 100].map(percentile),
    }
}

pub(super) fn time(ms: u64) -> String {
    jiff::Timestamp::from_millisecond(ms as i64)
        .map(|time| time.strftime("%F %T UTC").to_string())
        .unwrap_or_default()
}
