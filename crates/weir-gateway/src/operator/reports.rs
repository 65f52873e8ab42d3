//! Reads what one key, or every key, has used of a billing period.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use clap::ValueEnum;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use jiff::{
    Timestamp,
    civil::{Date, DateTime},
    tz::TimeZone,
};
use serde::Deserialize;
use tokio::time::sleep;
use tower_weir::{BoxError, Key, Limit, Limiter, Report, StoreError, StoreErrorKind, internal};

use super::{
    catalog::Catalog,
    target::{Named, Target, out_of_reach},
};
use crate::plans::Periods;

/// So many reports take Redis a few milliseconds, which is all that a request can have to wait for them.
const AT_ONCE: usize = 128;
const TRIES: u32 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Period {
    #[default]
    Current,
    Previous,
}

/// The time to report on. Where `from` or `to` is missing, each key's own billing period supplies it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    pub(crate) period: Period,
    pub(crate) from: Option<SystemTime>,
    pub(crate) to: Option<SystemTime>,
}

pub(crate) struct Reports<'a> {
    catalog: &'a Catalog,
    limiter: Limiter,
    limit: Limit,
    /// It is `None` for every key.
    keys: Option<Vec<Key>>,
    span: Span,
    now: SystemTime,
}

impl<'a> Reports<'a> {
    /// Checks the question. If it has no key, it is about every key.
    pub(crate) async fn open(catalog: &'a Catalog, named: &Named, span: Span) -> Result<Self, BoxError> {
        let limit = catalog.limit(&named.limit)?;
        span.check(&limit, named.key.is_empty())?;
        let limiter = catalog.limiter()?;
        // A live override can have a billing day of its own. If they cannot be read, the reports say why.
        let _ = limiter.overrides().await;
        let keys = match named.key.is_empty() {
            true => None,
            false => {
                Some(Target::find(catalog, named).await?.counters.into_iter().map(|(_, key)| key).collect())
            }
        };
        Ok(Self { catalog, limiter, limit, keys, span, now: SystemTime::now() })
    }

    /// Each key's report, as soon as it has been read. The outer error is for a list that cannot go on.
    pub(crate) fn stream(&self) -> impl Stream<Item = Result<Result<Report, StoreError>, StoreError>> + Send {
        let keys = match &self.keys {
            None => self.limiter.keys(&self.limit).boxed(),
            Some(keys) => stream::iter(keys.clone()).map(Ok).boxed(),
        };
        keys.map_ok(move |key| async move { Ok(self.read_with_retries(&key).await) })
            .try_buffered(AT_ONCE)
            .boxed()
    }

    /// A long list must not end at one slow reply.
    async fn read_with_retries(&self, key: &Key) -> Result<Report, StoreError> {
        for _ in 1..TRIES {
            match self.read(key).await {
                Err(error) if !is_about_one_key(&error) => sleep(Duration::from_millis(250)).await,
                result => return result,
            }
        }
        self.read(key).await
    }

    async fn read(&self, key: &Key) -> Result<Report, StoreError> {
        let (limit, periods) = self.catalog.billing_of(&self.limiter, &self.limit, key).await?;
        self.limiter.report(&limit, key, self.span.time(&periods, self.now)).await
    }
}

impl Span {
    fn check(self, limit: &Limit, lists_all: bool) -> Result<(), BoxError> {
        if !internal::is_billing_period(limit.quota()) {
            let (name, quota) = (limit.name(), limit.quota());
            let fix = r#"only a rate such as "1000/month" or "1000/day in UTC" keeps a history"#;
            return Err(format!("limit {name:?} is \"{quota}\", which is no billing period; {fix}").into());
        }
        if internal::is_per_instance(limit) {
            return Err(out_of_reach(limit));
        }
        let Some(from) = self.from else { return Ok(()) };
        let now = SystemTime::now();
        if self.to.is_some_and(|to| to <= from) {
            return Err(
                "`to` must be later than `from`; it is the day after the last one that you want".into()
            );
        }
        let periods = Periods::of(limit.quota());
        let previous_period = periods.at(now).and_then(|current| periods.before(current.start));
        let kept_since = previous_period.map_or(now, |period| period.start).min(now - internal::HISTORY_KEPT);
        if lists_all && from < kept_since {
            let start = humantime::format_rfc3339_seconds(kept_since + Duration::from_secs(1));
            return Err(format!(
                "a key that was last used before {start} may have expired; start then or later, or name a KEY"
            )
            .into());
        }
        Ok(())
    }

    fn time(self, periods: &Periods, now: SystemTime) -> Range<SystemTime> {
        let current = periods.at(now).unwrap_or(now..now);
        match (self.from, self.to, self.period) {
            (Some(from), Some(to), _) => from..to,
            (Some(from), None, _) => from..current.end.max(from),
            (None, Some(to), _) => periods.before(to).map_or(to, |period| period.start)..to,
            (None, None, Period::Previous) => periods.before(current.start).unwrap_or(now..now),
            (None, None, Period::Current) => current,
        }
    }
}

pub(crate) fn is_about_one_key(error: &StoreError) -> bool {
    matches!(error.kind(), StoreErrorKind::Invalid | StoreErrorKind::BadKey)
}

/// A report as one object of JSON. It lists the days only if they are wanted.
pub(crate) fn to_json(report: &Report, by_day: bool) -> serde_json::Result<serde_json::Value> {
    let mut json = serde_json::to_value(report)?;
    if let Some(object) = json.as_object_mut().filter(|_| !by_day) {
        object.remove("days");
    }
    Ok(json)
}

/// Reads a UTC day, or a time that has an offset.
pub(crate) fn parse_date(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let day = Date::strptime("%Y-%m-%d", text).ok().filter(|_| text.find('-') == Some(4));
    let midnight = day.and_then(|day| day.to_zoned_datetime(TimeZone::UTC).ok()).map(|time| time.timestamp());
    match midnight.or_else(|| text.parse().ok()) {
        Some(time) if time >= Timestamp::UNIX_EPOCH => {
            SystemTime::try_from(time).map_err(|error| error.to_string())
        }
        None if text.parse::<DateTime>().is_ok() && text.contains(':') => {
            Err("a time without a zone is ambiguous; end it with Z for UTC, or with an offset such as +01:00"
                .to_owned())
        }
        None if text.split('-').map(str::len).eq([4, 2, 2])
            && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') =>
        {
            Err("there is no such day; write a date as year, month and day, such as 2026-01-31".to_owned())
        }
        _ => Err("write a date since 1970 as year, month and day, such as 2026-01-31".to_owned()),
    }
}
