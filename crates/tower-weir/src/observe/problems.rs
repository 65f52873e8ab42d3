//! The reasons for which a limit is not enforced. Each one that occurs is logged and shown in `health`.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{log_interval::LogInterval, metrics};
use crate::model::{Key, Limit, StoreError, StoreErrorKind};

/// A problem shows in `health` for this long after it last occurred.
const SHOWN_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Store(StoreErrorKind),
    Evicted,
    StoreLost,
    SettlementLost,
    ShadowDropped,
    NoLimits,
    UnknownDomain,
    CostMissing,
}

const REASONS: usize = StoreErrorKind::ALL.len() + 7;

impl Reason {
    fn all() -> impl Iterator<Item = Self> {
        let others = [
            Self::Evicted,
            Self::StoreLost,
            Self::SettlementLost,
            Self::ShadowDropped,
            Self::NoLimits,
            Self::UnknownDomain,
            Self::CostMissing,
        ];
        StoreErrorKind::ALL.into_iter().map(Self::Store).chain(others)
    }

    /// The reason's name in metrics, logs and the manual.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Store(kind) => kind.label(),
            Self::Evicted => "evicted",
            Self::StoreLost => "store_lost",
            Self::SettlementLost => "settlement_lost",
            Self::ShadowDropped => "shadow_dropped",
            Self::NoLimits => "no_limits",
            Self::UnknownDomain => "unknown_domain",
            Self::CostMissing => "cost_missing",
        }
    }

    fn summary(self) -> &'static str {
        match self {
            Self::Store(StoreErrorKind::Lookup) => {
                "a rule's lookup failed, so its last quota or its failure policy applies"
            }
            Self::Store(StoreErrorKind::Invalid) => "a charge that its limit cannot take was refused",
            Self::Store(_) => "Redis did not decide some requests, so their failure policy applies",
            Self::Evicted => "counts that were still in use were evicted from memory",
            Self::StoreLost => {
                "Redis has lost data, so invoices can be too low, and short quotas have refilled"
            }
            Self::SettlementLost => "a settlement, or usage from an outage, may not have reached Redis",
            Self::ShadowDropped => "a shadow rule skipped some requests",
            Self::NoLimits => "requests pass, as there is no limit",
            Self::UnknownDomain => "requests pass, as Envoy names a domain that no file has",
            Self::CostMissing => "a response did not give its cost, so its estimate stays charged",
        }
    }
}

/// Something that has just kept a limit from being enforced. See [`Health`](crate::Health).
#[derive(Clone, Debug)]
pub struct Problem {
    pub(crate) reason: Reason,
    pub(crate) last_seen: Instant,
    detail: String,
}

impl Problem {
    /// The `reason` label of the metric `weir_uncounted_total`, such as `timeout` or `evicted`.
    pub fn reason(&self) -> &'static str {
        self.reason.label()
    }
}

/// The reason, and its latest cause.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason(), self.detail)
    }
}

/// The recent problems of one limiter.
pub(crate) struct Problems {
    start: Instant,
    last_loss: Mutex<Option<Instant>>,
    records: [Record; REASONS],
}

#[derive(Default)]
struct Record {
    /// When `latest` is next brought up to date, in milliseconds from the start. In an outage every
    /// request reports, and this spares most of them the lock and the text.
    next_update: AtomicU64,
    latest: Mutex<Option<Problem>>,
    log: LogInterval,
}

impl Problems {
    pub(crate) fn new() -> Self {
        metrics::start_at_zero(Reason::all().map(Reason::label));
        Self { start: Instant::now(), last_loss: Mutex::new(None), records: Default::default() }
    }

    /// Counts and reports a store or a lookup that failed. Whether a request passes is its policy's to say.
    pub(crate) fn store_error(&self, error: &StoreError) {
        metrics::store_error(error);
        self.report(Reason::Store(error.kind()), error, false);
    }

    /// Counts and reports something that has gone uncounted.
    pub(crate) fn uncounted(&self, reason: Reason, detail: impl fmt::Display) {
        metrics::uncounted(reason.label());
        self.report(reason, detail, false);
    }

    /// Counts and reports a loss of data other than an eviction. Each is logged, as each leaves a gap in the invoices. One loss
    /// can be noticed on many shards at once.
    pub(crate) fn store_lost(&self, cause: &str) {
        let reason = Reason::StoreLost;
        let last_loss = self.last_loss.lock().replace(Instant::now());
        let is_another = last_loss.is_some_and(|time| time.elapsed() >= Duration::from_secs(2));
        metrics::uncounted(reason.label());
        self.report(reason, cause, is_another);
    }

    /// Counts and reports units that will not reach Redis, or may not have.
    pub(crate) fn settlement_lost(&self, limit: &Limit, key: &Key, cause: impl fmt::Display) {
        metrics::settlement_lost();
        self.uncounted(Reason::SettlementLost, format_args!("limit {:?}, key {key}: {cause}", limit.name()));
    }

    fn report(&self, reason: Reason, detail: impl fmt::Display, must_log: bool) {
        let Some((_, record)) = Reason::all().zip(&self.records).find(|(known, _)| *known == reason) else {
            debug_assert!(false, "{reason:?} is missing from `Reason::all`");
            return;
        };
        let last_seen = Instant::now();
        let now_ms = (last_seen - self.start).as_millis() as u64;
        if now_ms < record.next_update.load(Relaxed) {
            return;
        }
        record.next_update.store(now_ms + 1, Relaxed);
        let detail = detail.to_string();
        match (record.log.is_due() || must_log, reason) {
            (true, Reason::StoreLost) => {
                tracing::error!(reason = reason.label(), cause = detail, "{}", reason.summary())
            }
            (true, _) => tracing::warn!(reason = reason.label(), cause = detail, "{}", reason.summary()),
            (false, _) => {}
        }
        *record.latest.lock() = Some(Problem { reason, last_seen, detail });
    }

    pub(crate) fn recent(&self) -> Vec<Problem> {
        let all = self.records.iter().filter_map(|record| record.latest.lock().clone());
        all.filter(|problem| problem.last_seen.elapsed() < SHOWN_FOR).collect()
    }
}
