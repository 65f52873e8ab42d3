//! Reads the fleet's activity. It takes two calls, and scans nothing.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use redis::cmd;

use super::{
    publisher::Publisher,
    rings::{RINGS, Ring, instances_name},
    summary::{Summary, Totals},
};
use crate::{
    model::{Key, LATEST_MS, Limit, StoreError, to_time},
    store::redis::RedisStore,
};

/// What all instances have decided in some span of time, in buckets of equal length.
#[derive(Debug)]
pub struct Activity {
    /// When the first bucket starts.
    pub start: SystemTime,
    /// The length of each bucket.
    pub step: Duration,
    /// How many buckets there are. The last is still being filled.
    pub buckets: usize,
    /// The time by the store's clock.
    pub now: SystemTime,
    /// Each limit's totals in each bucket, by the limit's name.
    pub limits: BTreeMap<String, Vec<Totals>>,
    /// The keys that were refused, with the most refused first.
    pub refusals: Vec<Refusals>,
    /// The instances that have had traffic in that time.
    pub instances: Vec<Instance>,
}

/// One key's refusals under one limit. The counts are never too high, and they are too low only for keys that are seldom refused.
#[derive(Debug)]
pub struct Refusals {
    /// The limit's name.
    pub limit: String,
    /// The key. Under a fair limit it is the tenant.
    pub key: Key,
    /// The sum of the counts.
    pub total: u64,
    /// The index of each bucket that has any refusals, in order, and how many it has.
    pub counts: Vec<(usize, u64)>,
}

/// What an instance said about itself when it last published.
#[derive(Debug)]
pub struct Instance {
    /// Its machine's name and its process's id.
    pub name: String,
    /// When that was.
    pub reported_at: SystemTime,
    /// How many sums of usage and blocks had not reached Redis.
    pub pending: u64,
    /// The reasons for which it was not enforcing some limit.
    pub problems: Vec<String>,
}

/// The buckets to read.
struct Span {
    ring: Ring,
    now: u64,
    starts: Vec<u64>,
}

impl Span {
    /// The finest ring that reaches back far enough has the buckets.
    fn of(since: Duration, now: u64) -> Self {
        let [.., coarsest] = RINGS;
        let since_ms = since.as_millis().min(coarsest.span_ms.into()) as u64;
        let ring = RINGS.into_iter().find(|ring| ring.span_ms >= since_ms).unwrap_or(coarsest);
        let first = ring.start_of(now.saturating_sub(since_ms));
        Self { ring, now, starts: (first..=now).step_by(ring.step_ms as usize).collect() }
    }
}

impl Publisher {
    /// Reads the activity of the last `since`. A long name is stored as a hash, which only the known `limits` can turn back.
    pub(in crate::limiter) async fn read(
        &self,
        since: Duration,
        limits: &[Limit],
    ) -> Result<Activity, StoreError> {
        let (span, summaries, instances) = match &self.remote {
            Some(remote) => self.read_redis(&remote.store, since).await?,
            None => self.read_memory(since).await,
        };
        let known: HashMap<&str, &str> =
            limits.iter().map(|limit| (limit.series().stored_name(), limit.name())).collect();
        let name_of =
            |stored: &str| known.get(stored).map_or_else(|| unescape(stored), |name| (*name).to_owned());

        let mut limits = BTreeMap::new();
        let mut counts = HashMap::<String, Vec<(usize, u64)>>::new();
        for (index, summary) in summaries.into_iter().enumerate() {
            for (name, totals) in summary.limits {
                limits.entry(name_of(&name)).or_insert_with(|| vec![Totals::default(); span.starts.len()])
                    [index] += totals;
            }
            for (name, totals) in summary.keys {
                counts.entry(name).or_default().push((index, totals.refused));
            }
        }
        let mut refusals = Vec::from_iter(counts.into_iter().filter_map(|(name, counts)| {
            let (limit, key) = name.split_once(' ')?;
            let total = counts.iter().map(|(_, count)| *count).fold(0, u64::saturating_add);
            Some(Refusals { limit: name_of(limit), key: Key::from_stored(key).ok()?, total, counts })
        }));
        refusals.sort_unstable_by(|a, b| {
            (Reverse(a.total), &a.limit, a.key.as_str()).cmp(&(Reverse(b.total), &b.limit, b.key.as_str()))
        });

        let start = to_time(span.starts.first().copied().unwrap_or(span.now));
        let instances = instances.split_inclusive('\n').filter_map(Instance::parse);
        let mut instances = Vec::from_iter(instances.filter(|instance| instance.reported_at >= start));
        instances.sort_by(|a, b| a.name.cmp(&b.name));
        let step = Duration::from_millis(span.ring.step_ms);
        Ok(Activity {
            start,
            step,
            buckets: span.starts.len(),
            now: to_time(span.now),
            limits,
            refusals,
            instances,
        })
    }

    async fn read_redis(
        &self,
        store: &RedisStore,
        since: Duration,
    ) -> Result<(Span, Vec<Summary>, String), StoreError> {
        let instances_name = instances_name(store.prefix());
        let now = match self.clock.supplied_ms() {
            Some(now) => now,
            None => {
                // A proxy passes on only the commands that name a key.
                let time = cmd("EVAL").arg("return redis.call('TIME')").arg(1).arg(&instances_name).take();
                let (seconds, micros): (u64, u64) = store.query(&Key::global(), &time).await?;
                seconds.saturating_mul(1000).saturating_add(micros / 1000).min(LATEST_MS)
            }
        };
        let span = Span::of(since, now);
        let names =
            Vec::from_iter(span.starts.iter().map(|start| span.ring.bucket_name(store.prefix(), *start)));
        let values: Vec<Option<Vec<u8>>> =
            store.query(&Key::global(), cmd("MGET").arg(instances_name).arg(names)).await?;
        let mut texts =
            values.iter().map(|value| String::from_utf8_lossy(value.as_deref().unwrap_or_default()));
        let instances = texts.next().unwrap_or_default().into_owned();
        let summaries = texts
            .zip(&span.starts)
            .map(|(text, start)| Summary::from_bucket(&text, *start).unwrap_or_default());
        let summaries = summaries.collect();
        Ok((span, summaries, instances))
    }

    async fn read_memory(&self, since: Duration) -> (Span, Vec<Summary>, String) {
        self.publish().await;
        let span = Span::of(since, self.clock.steady_ms());
        let state = self.state.lock().await;
        let summary = |start: &u64| match state.buckets.get(&(span.ring, span.ring.index_of(*start))) {
            Some((stored_start, summary)) if stored_start == start => summary.clone(),
            _ => Summary::default(),
        };
        let summaries = span.starts.iter().map(summary).collect();
        let own_line = format!("0 0 {} {}\n", span.now, self.status());
        (span, summaries, own_line)
    }
}

impl Instance {
    /// The last line can be cut short, and then has no line end.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.strip_suffix('\n')?.split(' ').skip(2);
        let reported_at = to_time(words.next()?.parse::<u64>().ok()?.min(LATEST_MS));
        let name = unescape(words.next()?);
        let pending = words.next()?.parse().ok()?;
        Some(Self { name, reported_at, pending, problems: words.map(str::to_owned).collect() })
    }
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
