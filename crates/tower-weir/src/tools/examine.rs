//! Tries the real script on the real store, to find out before a deploy whether limits would be enforced.

use std::{
    collections::HashMap,
    fmt,
    future::poll_fn,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant, SystemTime},
};

use crate::{
    limiter::{Clear, Denied, Limiter},
    model::{
        Algorithm, ChangeError, Charge, ConfigError, Diagnostic, FailurePolicy, Key, Limit, Place, Quota,
        StoreError, StoreErrorKind, quote,
    },
    observe::metrics::muted,
    store::redis::RedisStore,
};

/// The file's deadline is meant for a warm connection, so a first one gets this long.
const FIRST_CONNECT: Duration = Duration::from_secs(5);

/// What [`Config::examine_store`](crate::config::Config::examine_store) found. `Display` gives a line for each
/// finding. The text is for people, and may change.
#[derive(Clone, Debug, Default)]
pub struct StoreReport {
    lines: Vec<String>,
    diagnostics: Vec<Diagnostic>,
    error: Option<String>,
}

impl StoreReport {
    /// Why limits would not be enforced, and the fix. `None` if they would be.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// What works, and may lose counts or time out.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.diagnostics
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.diagnostics.push(Diagnostic::warning(Place::Everything, text));
    }
}

impl fmt::Display for StoreReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        self.diagnostics.iter().try_for_each(|diagnostic| writeln!(f, "{}: {diagnostic}", diagnostic.level()))
    }
}

pub(crate) async fn examine(limiter: &Limiter, limits: &[Limit], uses_system_clock: bool) -> StoreReport {
    let mut report = StoreReport::default();
    match limiter.redis_store() {
        Some(store) => {
            let trial = Trial { limiter, store, run: RandomState::new().hash_one(0) };
            let mut running = Box::pin(trial.run(limits, uses_system_clock, &mut report));
            let result = poll_fn(move |cx| muted(|| running.as_mut().poll(cx))).await;
            report.error = result.err();
        }
        None => {
            report.lines.push("store: this process's memory, so there is nothing to connect to".to_owned())
        }
    }
    report
}

struct Trial<'a> {
    limiter: &'a Limiter,
    store: &'a RedisStore,
    /// Keeps our counters apart from those of another trial.
    run: u64,
}

impl Trial<'_> {
    async fn run(
        &self,
        limits: &[Limit],
        uses_system_clock: bool,
        report: &mut StoreReport,
    ) -> Result<(), String> {
        self.connect().await.map_err(|error| with_fix(&error))?;
        let shared = || limits.iter().filter(|limit| !limit.is_per_instance());
        let long = shared().find(|limit| {
            limit.quota().is_billing_period() || limit.quota().period() >= Duration::from_secs(86_400)
        });
        self.describe_servers(uses_system_clock, long, report).await;

        let mut algorithms = vec![Algorithm::default()];
        for limit in shared().filter(|limit| !limit.quota().is_concurrent()) {
            if !algorithms.contains(&limit.quota().algorithm()) {
                algorithms.push(limit.quota().algorithm());
            }
        }
        for &algorithm in &algorithms {
            self.try_algorithm(algorithm).await.map_err(|error| format!("{algorithm}: {error}"))?;
        }
        let mut names = Vec::from_iter(algorithms.iter().map(Algorithm::to_string));
        for (name, charge) in
            self.special_charges(&Vec::from_iter(shared())).map_err(|error| error.to_string())?
        {
            self.try_charge(charge).await.map_err(|error| format!("{name}: {error}"))?;
            names.push(name.to_owned());
        }
        report.lines.push(format!("ACL: allows charging, settling and resetting under {}", names.join(", ")));

        match self.limiter.overrides().await {
            Ok(live) => report.lines.push(format!("live overrides: {}", live.len())),
            Err(ChangeError::Store(error)) if error.kind() == StoreErrorKind::Auth => {
                report.warn(format!("limits are enforced, but live overrides are not obeyed: {error}"));
            }
            Err(ChangeError::Store(error)) => return Err(error.to_string()),
            Err(ChangeError::Invalid(_)) => {}
        }
        self.try_routing().await?;
        report.lines.insert(0, format!("topology: {}", self.store.topology()));
        self.time_round_trips(report).await
    }

    async fn connect(&self) -> Result<(), StoreError> {
        let start = Instant::now();
        loop {
            let result = self.limiter.ping().await;
            let is_late = |error: &StoreError| {
                matches!(error.kind(), StoreErrorKind::Timeout | StoreErrorKind::Overloaded)
            };
            if !result.as_ref().is_err_and(is_late) || start.elapsed() > FIRST_CONNECT {
                return result;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// `long` is a limit whose counts have to last a day or more.
    async fn describe_servers(
        &self,
        uses_system_clock: bool,
        long: Option<&Limit>,
        report: &mut StoreReport,
    ) {
        let clock = if uses_system_clock { "this machine's" } else { "Redis's TIME" };
        for primary in self.store.primaries() {
            let server = primary.name();
            let facts = primary.facts().await;
            let read_at = SystemTime::now();
            let Ok(Some(facts)) = facts else {
                report.lines.push(format!(
                    "{server}: does not answer INFO, so its version and eviction policy are unknown"
                ));
                report.lines.push(format!("{server}: clock: {clock}"));
                continue;
            };
            let version = match facts.get("valkey_version") {
                Some(version) => format!("Valkey {version}"),
                None => format!("Redis {}", facts.get("redis_version").unwrap_or("of an unknown version")),
            };
            report.lines.push(format!("{server}: version: {version}"));
            report.lines.push(format!(
                "{server}: eviction policy: {}",
                facts.get("maxmemory_policy").unwrap_or("unknown")
            ));
            if facts.evicts_by().is_some() {
                report.warn(format!("{server} may evict limiter keys; set maxmemory-policy to noeviction"));
            }
            if let Some(limit) = long
                && facts.get("aof_enabled") == Some("0")
            {
                let name = quote(limit.name());
                let saves = primary
                    .query::<HashMap<String, String>>(redis::cmd("CONFIG").arg("GET").arg("save"))
                    .await;
                report.warn(match saves.ok().and_then(|mut found| found.remove("save")).as_deref() {
                    Some("") => format!("{server} has no persistence, so a restart would lose all usage of limit {name}; set appendonly to yes"),
                    None => format!("{server} has no append-only file, so a crash would lose some or all usage of limit {name}; set appendonly to yes"),
                    Some(_) => format!(
                        "{server} keeps only snapshots, so a crash would lose the usage of limit {name} since the last one, \
                         which can be an hour old or more; set appendonly to yes"
                    ),
                });
            }
            let theirs =
                facts.get("server_time_usec").and_then(|time| time.parse().ok()).map(Duration::from_micros);
            let apart = theirs.map(|theirs| {
                theirs.abs_diff(read_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
            });
            let apart_text =
                apart.map(|apart| format!("; the two machines are {} ms apart", apart.as_millis()));
            report.lines.push(format!("{server}: clock: {clock}{}", apart_text.unwrap_or_default()));
            if uses_system_clock && apart.is_some_and(|apart| apart > Duration::from_secs(1)) {
                report.warn("an instance whose clock runs ahead frees quota early; keep the clocks in step");
            }
        }
    }

    /// Uses every command that the algorithm can need.
    async fn try_algorithm(&self, algorithm: Algorithm) -> Result<(), String> {
        let burst = algorithm.is_bucket().then_some(3);
        let quota = Quota::per_hour(3).shaped(algorithm, burst).map_err(|error| error.to_string())?;
        let limit = probe_limit(0, quota);
        let key = self.key(0);
        let reservation = self.limiter.reserve(&limit, &key, 2).await.map_err(|denied| refusal(&denied))?;
        let is_enforced =
            self.limiter.reserve(&limit, &key, 2).await.is_err_and(|denied| denied.store_error().is_none());
        let settled = reservation.settle_and_wait(0).await;
        let reset = self.limiter.reset(&limit, &key).await;
        settled.and(reset).map_err(|error| with_fix(&error))?;
        if is_enforced { Ok(()) } else { Err("a request over its limit was not denied".to_owned()) }
    }

    /// A charge of each kind among the `limits` that runs parts of the script which no algorithm does.
    fn special_charges(&self, limits: &[&Limit]) -> Result<Vec<(&'static str, Charge)>, ConfigError> {
        let now = SystemTime::now();
        let charge = |quota: Quota| Charge::new(&probe_limit(0, quota), &self.key(0));
        let has = |is_wanted: fn(&Limit) -> bool| limits.iter().any(|limit| is_wanted(limit));
        // This bucket takes a fraction of a millisecond to refill, which not every Lua handles alike.
        let fair = charge(Quota::per_second(30).token_bucket(100)?).fair_to(&self.key(1), 1);
        let billed = charge(Quota::between(3, now, now + Duration::from_secs(3600))?);
        let kinds = [
            (has(Limit::is_pool), "a fair limit", fair),
            (has(|limit| limit.quota().is_billing_period()), "a billing period", billed),
            (has(|limit| limit.quota().is_concurrent()), "slots", charge(Quota::concurrent(3))),
        ];
        Ok(kinds
            .into_iter()
            .filter(|(is_used, ..)| *is_used)
            .map(|(_, name, charge)| (name, charge))
            .collect())
    }

    /// The second call finds the state that the first has stored.
    async fn try_charge(&self, charge: Charge) -> Result<(), String> {
        for _ in 0..2 {
            self.limiter.check_all([charge.clone()]).await.map_err(|denied| refusal(&denied))?;
        }
        self.limiter.send_pending(|| false).await;
        self.limiter.clear(charge, Clear::Everything).await.map_err(|error| with_fix(&error))
    }

    /// A proxy may send a whole script to the shard of its first key. Counters that were charged together
    /// are then missing when each is read by itself.
    async fn try_routing(&self) -> Result<(), String> {
        let quota = Quota::per_minute(1);
        let by_key = Vec::from_iter((1..=16).map(|n| (probe_limit(0, quota), self.key(n))));
        let by_limit = Vec::from_iter((1..=16).map(|n| (probe_limit(n, quota), self.key(0))));
        let trials = [
            (by_key, "set `sharded = true` in [store]"),
            (by_limit, "have it route by what stands in braces, as twemproxy does with `hash_tag: \"{}\"`"),
        ];
        for (counters, fix) in trials {
            let charges = counters.iter().map(|(limit, key)| Charge::new(limit, key));
            self.limiter.check_all(charges).await.map_err(|denied| refusal(&denied))?;
            for (limit, key) in &counters {
                let usage = self.limiter.peek(limit, key).await.map_err(|error| with_fix(&error))?;
                if usage.remaining() > 0 {
                    return Err(format!(
                        "this endpoint has shards behind it, and sends keys to the wrong ones; {fix}"
                    ));
                }
                self.limiter.reset(limit, key).await.map_err(|error| with_fix(&error))?;
            }
        }
        Ok(())
    }

    async fn time_round_trips(&self, report: &mut StoreReport) -> Result<(), String> {
        let limit = probe_limit(0, Quota::per_minute(1));
        let mut times = Vec::new();
        for n in 0..9 {
            let start = Instant::now();
            self.limiter.peek(&limit, &self.key(n)).await.map_err(|error| with_fix(&error))?;
            times.push(start.elapsed());
        }
        times.sort();
        let median = times[times.len() / 2];
        let deadline = self.store.timeout();
        report.lines.push(format!(
            "round trip: {:.2} ms, with a deadline of {deadline:?}",
            median.as_secs_f64() * 1e3
        ));
        if median > deadline / 2 {
            report.warn("the round trip takes over half of the deadline; raise `timeout` in [store]");
        }
        Ok(())
    }

    fn key(&self, n: u32) -> Key {
        Key::id(format_args!("{:x}-{n}", self.run))
    }
}

fn probe_limit(n: u32, quota: Quota) -> Limit {
    Limit::new(format!("weir-probe-{n}"), quota).on_failure(FailurePolicy::Closed)
}

fn refusal(denied: &Denied) -> String {
    denied.store_error().map_or_else(|| format!("a new counter had no room: {denied}"), with_fix)
}

/// Most errors name their own fix.
fn with_fix(error: &StoreError) -> String {
    let fix = match error.kind() {
        StoreErrorKind::Connection => "; check the address, and whether it needs rediss://",
        StoreErrorKind::Timeout | StoreErrorKind::Overloaded => {
            "; check the address, or raise `timeout` in [store]"
        }
        // Redis does not always say which of a script's commands it has refused.
        StoreErrorKind::Server | StoreErrorKind::Auth if error.to_string().contains("script") => {
            "; if the host refuses TIME in scripts, set clock = \"system\" in [store]"
        }
        _ => "",
    };
    format!("{error}{fix}")
}
