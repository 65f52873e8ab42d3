//! The commands that answer a question and exit.

use std::{
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use http::{Method, Uri};
use tower_weir::{BoxError, Key, Limit, Limiter, StoreError, StoreErrorKind, config::Config};

use crate::{cli::Counter, settings::Settings};

pub(crate) async fn check(file: &Path, connect: bool) -> Result<String, BoxError> {
    let Settings { config, upstream, .. } = Settings::load(file)?;
    let warnings = config.warnings().map(|warning| format!("warning: {warning}\n"));
    let mut report: String = warnings.chain(config.notes().map(|note| format!("note: {note}\n"))).collect();
    if connect {
        let examined = config.examine_store().await?;
        report += &examined.to_string();
        if let Some(error) = examined.error() {
            let _ = std::io::stdout().write_all(report.as_bytes());
            return Err(format!("limits would not be enforced: {error}").into());
        }
    }
    let store = if config.uses_redis() { "in Redis" } else { "in memory" };
    let note = if upstream.is_some() { "" } else { "; `weir serve` would also need `upstream`" };
    Ok(format!("{report}{}: ok, counting {store}{note}\n", file.display()))
}

pub(crate) fn explain(file: &Path, method: &str, path: &str) -> Result<String, BoxError> {
    let rules = Config::load(file)?.rules();
    let method: Method = method
        .to_ascii_uppercase()
        .parse()
        .map_err(|_| format!("invalid method {method:?}; write one such as GET"))?;
    let target = path.parse::<Uri>().ok().filter(|target| target.path().starts_with('/'));
    let target = target.ok_or_else(|| format!("invalid path {path:?}; write one such as /users/1"))?;
    Ok(rules.explain(&method, target.path()))
}

pub(crate) async fn inspect(counter: &Counter) -> Result<String, BoxError> {
    let (limiter, counters) = find(counter)?;
    let mut report = String::new();
    for (limit, key) in &counters {
        let (usage, quota) = (patiently(|| limiter.peek(limit, key)).await?, limit.quota());
        let standing = match usage.blocked_for() {
            _ if quota.is_unlimited() => "not counted".to_owned(),
            Some(block) => format!("0 of {} remaining, blocked for {block:?}", quota.burst()),
            None => {
                format!("{} of {} remaining, reset in {:?}", usage.remaining(), quota.burst(), usage.reset())
            }
        };
        report += &format!("{} ({quota}) {key}: {standing}\n", limit.name());
    }
    Ok(report)
}

pub(crate) async fn reset(counter: &Counter) -> Result<String, BoxError> {
    let (limiter, counters) = find(counter)?;
    let mut report = String::new();
    for (limit, key) in &counters {
        patiently(|| limiter.reset(limit, key)).await?;
        report += &format!("{} ({}) {key}: reset\n", limit.name(), limit.quota());
    }
    Ok(report)
}

fn find(counter: &Counter) -> Result<(Limiter, Vec<(Limit, Key)>), BoxError> {
    let config = Config::load(&counter.file)?;
    let values: Vec<&str> = counter.key.iter().map(String::as_str).collect();
    let counters = config.rules().counters(&counter.limit, &values)?;
    if !config.uses_redis() || counters.iter().any(|(limit, _)| limit.is_per_instance()) {
        return Err(format!(
            "limit {:?} is counted in each gateway's memory, which this command cannot reach; \
             it needs a [store] and a shared scope",
            counter.limit
        )
        .into());
    }
    Ok((config.limiter()?, counters))
}

/// Tries again for a while after a timeout, as the file's deadline leaves no time for a slow first connection.
async fn patiently<T, F: Future<Output = Result<T, StoreError>>>(
    ask: impl Fn() -> F,
) -> Result<T, StoreError> {
    let start = Instant::now();
    loop {
        let result = ask().await;
        let late =
            |error: &StoreError| matches!(error.kind(), StoreErrorKind::Timeout | StoreErrorKind::Overloaded);
        if !result.as_ref().is_err_and(late) || start.elapsed() > Duration::from_secs(5) {
            return result;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
