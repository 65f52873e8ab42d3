//! Lists what keys have used of a billing period. Each key is printed as soon as it is read.

mod output;

use std::{
    io::{self, IsTerminal},
    ops::Range,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;
use tower_weir::{BoxError, Key, Limit, Report, StoreError, StoreErrorKind, internal};

use self::output::Output;
use super::{
    catalog::Catalog,
    note::note,
    progress::Progress,
    target::{Target, out_of_reach},
};
use crate::cli::{Period, Usage};

/// So many reports take Redis a few milliseconds, which is all that a request can have to wait for them.
const AT_ONCE: usize = 128;
const TRIES: u32 = 4;
const MAX_LISTED: u64 = 10;

pub(crate) async fn run(usage: &Usage) -> Result<String, BoxError> {
    let catalog = Catalog::load(&usage.counter.file)?;
    let limit = catalog.limit(&usage.counter.limit)?;
    check(usage, &limit)?;
    let limiter = catalog.limiter()?;
    // A live override can have a billing day of its own. If they cannot be read, the reports say why.
    let _ = limiter.overrides().await;
    let lists_all = usage.counter.key.is_empty();
    let keys = match lists_all {
        true => limiter.keys(&limit).boxed(),
        false => stream::iter(Target::find(&usage.counter).await?.counters).map(|(_, key)| Ok(key)).boxed(),
    };
    let now = SystemTime::now();
    let read = async |key: Key| {
        let report = async || {
            let plan = catalog.with_plan(&limiter, &limit, &key).await?;
            let limit = if internal::is_billing_period(plan.quota()) { &plan } else { &limit };
            limiter.report(limit, &key, time(usage, &internal::in_force(&limiter, limit, &key), now)).await
        };
        Ok(with_retries(report).await)
    };
    let mut reports = keys.map_ok(read).try_buffered(AT_ONCE);

    let mut output = Output::new(usage);
    // Rows that go to the terminal show the progress by themselves.
    let mut progress = (!io::stdout().is_terminal()).then(|| Progress::new("keys read"));
    let (mut read, mut failed) = (0, 0);
    while let Some(result) = reports.try_next().await? {
        read += 1;
        progress.iter_mut().for_each(|progress| progress.show(read));
        match result {
            Ok(report) => match output.write(&report) {
                // A closed pipe is the reader's choice.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(String::new()),
                written => written?,
            },
            Err(error) if lists_all && is_about_one_key(&error) => {
                failed += 1;
                if failed <= MAX_LISTED {
                    progress.iter().for_each(Progress::clear);
                    note(error);
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    drop(progress);
    output
        .finish()
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    match failed {
        0 => Ok(String::new()),
        _ => Err(format!(
            "{failed} of {read} keys are left out, as their usage cannot be read exactly; see the notes above"
        )
        .into()),
    }
}

fn check(usage: &Usage, limit: &Limit) -> Result<(), BoxError> {
    if !internal::is_billing_period(limit.quota()) {
        let (name, quota) = (limit.name(), limit.quota());
        let fix = r#"only a rate such as "1000/month" or "1000/day in UTC" keeps a history"#;
        return Err(format!("limit {name:?} is \"{quota}\", which is no billing period; {fix}").into());
    }
    if internal::is_per_instance(limit) {
        return Err(out_of_reach(limit));
    }
    let Some((from, to)) = usage.from.zip(usage.to) else { return Ok(()) };
    if to <= from {
        return Err("--to must be later than --from; it is the day after the last one that you want".into());
    }
    let now = SystemTime::now();
    let previous_period = limit.quota().window_at(now).and_then(|current| window_before(limit, &current));
    let kept_since = previous_period.map_or(now, |period| period.start).min(now - internal::HISTORY_KEPT);
    if usage.counter.key.is_empty() && from < kept_since {
        let start = humantime::format_rfc3339_seconds(kept_since + Duration::from_secs(1));
        return Err(format!(
            "a key that was last used before {start} may have expired; start then or later, or name a KEY"
        )
        .into());
    }
    Ok(())
}

fn time(usage: &Usage, limit: &Limit, now: SystemTime) -> Range<SystemTime> {
    let current = limit.quota().window_at(now).unwrap_or(now..now);
    match (usage.from.zip(usage.to), usage.period) {
        (Some((from, to)), _) => from..to,
        (None, Some(Period::Previous)) => window_before(limit, &current).unwrap_or(now..now),
        (None, Some(Period::Current) | None) => current,
    }
}

pub(super) fn window_before(limit: &Limit, window: &Range<SystemTime>) -> Option<Range<SystemTime>> {
    limit.quota().window_at(window.start.checked_sub(Duration::from_millis(1))?)
}

/// A long list must not end at one slow reply.
async fn with_retries(report: impl AsyncFn() -> Result<Report, StoreError>) -> Result<Report, StoreError> {
    for _ in 1..TRIES {
        match report().await {
            Err(error) if !is_about_one_key(&error) => sleep(Duration::from_millis(250)).await,
            result => return result,
        }
    }
    report().await
}

fn is_about_one_key(error: &StoreError) -> bool {
    matches!(error.kind(), StoreErrorKind::Invalid | StoreErrorKind::BadKey)
}
