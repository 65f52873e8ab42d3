//! What a key has used of a billing period in some time, exactly.

use std::{ops::Range, time::SystemTime};

use humantime::format_rfc3339_seconds;

use super::handle::Limiter;
use crate::{
    algorithm::{Records, UsageBucket},
    model::{
        Charge, DAY_MS, Key, Limit, Quota, StoreError, StoreErrorKind, Window, quote, since_epoch, to_time,
    },
};

/// A key that is no longer used is kept for at least this long.
pub(crate) const KEPT_MS: u64 = 70 * DAY_MS;

/// What one key has used in some time. With the `serde` feature it serializes. See [`Limiter::report`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    key: Key,
    window: Window,
    days: Vec<Day>,
    restored: u64,
    undated_credits: u64,
}

/// A UTC day of a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Day {
    window: Window,
    units: u64,
    credits: u64,
}

impl Limiter {
    /// What `key` has used under a billing period's `limit` in this `time`, whichever plan it had. Resets change nothing here.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// # let (limiter, acme) = (Limiter::in_memory(), Key::id("acme"));
    /// # let (start, end) = (SystemTime::now() - Duration::from_secs(60), SystemTime::now() + Duration::from_secs(86_400));
    /// let tokens = Limit::new("tokens", Quota::between(1000, start, end)?.with_credits(500)?);
    /// limiter.reserve(&tokens, &acme, 1200).await?;
    ///
    /// let report = limiter.report(&tokens, &acme, start..end).await?;
    /// assert_eq!((report.units(), report.credits()), (1000, 200));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the report cannot be exact. The error then names the nearest times at which it would be. UTC midnights within
    /// 70 days always work, and so do the edges of the last four windows that were charged.
    ///
    /// It is also an error if the limit is no billing period, the time ends before it starts, or the store fails.
    pub async fn report(
        &self,
        limit: &Limit,
        key: &Key,
        time: Range<SystemTime>,
    ) -> Result<Report, StoreError> {
        let invalid = |problem: &str| {
            StoreError::new(
                StoreErrorKind::Invalid,
                format!("limit {}, key {key}: {problem}", quote(limit.name())),
            )
        };
        let own = Charge::new(limit, key);
        let overridden = self.attempt([own.clone()].into()).charges[0].clone_in_force();
        overridden.check_counter()?;
        let has_history =
            |charge: &Charge| charge.quota().is_billing_period() && charge.check_counter().is_ok();
        let charge = [own, overridden].into_iter().find(has_history);
        let charge = charge.ok_or_else(|| {
            invalid("only a billing period has a history; give the key's last plan that was one")
        })?;
        if time.end < time.start {
            return Err(invalid("the time ends before it starts; swap the two"));
        }
        let window = Window { start: since_epoch(time.start), end: since_epoch(time.end) };
        let records = self.engine().records(&charge, window).await?;
        check_exact(&records, window, &charge.quota()).map_err(|problem| invalid(&problem))?;
        Ok(Report::new(key, window, &records))
    }

    /// The [units](Report::units) of a [report](Self::report).
    ///
    /// # Errors
    ///
    /// As for `report`.
    pub async fn spent(&self, limit: &Limit, key: &Key, time: Range<SystemTime>) -> Result<u64, StoreError> {
        Ok(self.report(limit, key, time).await?.units())
    }
}

impl Report {
    /// The key.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The time that was asked for.
    pub fn time(&self) -> Range<SystemTime> {
        to_time(self.window.start)..to_time(self.window.end)
    }

    /// The units that were used, of the limit and as overage. What credits paid is left out.
    pub fn units(&self) -> u64 {
        self.days().map(Day::units).fold(0, u64::saturating_add)
    }

    /// The units that credits paid.
    pub fn credits(&self) -> u64 {
        self.days().map(Day::credits).fold(0, u64::saturating_add)
    }

    /// The units that Redis lost and an instance put back. They count against the limit. They are not in
    /// [`units`](Self::units), because that instance may not have known of a refund.
    pub fn restored(&self) -> u64 {
        self.restored
    }

    /// The credits that an earlier release of Weir spent, and that may belong to this time. That release did not record their
    /// days, so they are not in [`credits`](Self::credits).
    pub fn undated_credits(&self) -> u64 {
        self.undated_credits
    }

    /// The UTC days on which the key used anything, in order.
    pub fn days(&self) -> impl ExactSizeIterator<Item = &Day> + Clone {
        self.days.iter()
    }

    fn new(key: &Key, window: Window, records: &Records) -> Self {
        let is_inside = |bucket: &&UsageBucket| bucket.first >= window.start && bucket.last < window.end;
        let units = records
            .units
            .iter()
            .filter(is_inside)
            .map(|bucket| Day { units: bucket.units, ..Day::of(bucket) });
        let credits = records
            .credits
            .iter()
            .filter(is_inside)
            .map(|bucket| Day { credits: bucket.units, ..Day::of(bucket) });
        let mut days = Vec::from_iter(units.chain(credits));
        days.sort_by_key(|day| day.window.start);
        days.dedup_by(|later, earlier| {
            let overlaps = later.window.start < earlier.window.end;
            if overlaps {
                earlier.window.end = earlier.window.end.max(later.window.end);
                earlier.units = earlier.units.saturating_add(later.units);
                earlier.credits = earlier.credits.saturating_add(later.credits);
            }
            overlaps
        });
        let undated_credits = if window.start <= records.undated_until { records.undated_credits } else { 0 };
        Self { key: key.clone(), window, days, restored: records.restored, undated_credits }
    }
}

impl Day {
    /// The date, such as `2026-01-15`.
    pub fn date(&self) -> String {
        let start = format_rfc3339_seconds(to_time(self.window.start)).to_string();
        start.split('T').next().unwrap_or_default().to_owned()
    }

    /// From the day's midnight to the next. Days that are over 70 days old can be merged, and then this spans them all.
    pub fn time(&self) -> Range<SystemTime> {
        to_time(self.window.start)..to_time(self.window.end)
    }

    /// How many days this stands for. It is 1, unless days have been merged.
    pub fn length(&self) -> u64 {
        (self.window.end - self.window.start) / DAY_MS
    }

    /// The units that were used, without what credits paid.
    pub fn units(&self) -> u64 {
        self.units
    }

    /// The units that credits paid.
    pub fn credits(&self) -> u64 {
        self.credits
    }

    fn of(bucket: &UsageBucket) -> Self {
        let window =
            Window { start: bucket.first / DAY_MS * DAY_MS, end: (bucket.last / DAY_MS + 1) * DAY_MS };
        Self { window, units: 0, credits: 0 }
    }
}

fn check_exact(records: &Records, window: Window, quota: &Quota) -> Result<(), String> {
    let buckets = || records.units.iter().chain(&records.credits);
    let text = |ms: u64| format_rfc3339_seconds(to_time(ms));
    if window.start == window.end {
        return Ok(());
    }

    // If the key had any usage since then, it cannot have expired before the first use that it still has.
    let first_use = buckets().map(|bucket| bucket.first).min().unwrap_or(records.at);
    let previous_window = quota.window(quota.window(first_use).start.saturating_sub(1));
    let kept_since = (first_use / DAY_MS * DAY_MS).saturating_sub(KEPT_MS).min(previous_window.start);
    let kept_since = kept_since.max(records.at.saturating_sub(quota.remembers_ms()));
    if window.start < kept_since {
        let start = text(kept_since.next_multiple_of(1000));
        return Err(format!("usage from before {start} may have expired; start the report then or later"));
    }

    for (edge, time) in [("start", window.start), ("end", window.end)] {
        let straddling = |time: u64| buckets().find(|bucket| bucket.straddles(time));
        if straddling(time).is_none() {
            continue;
        }
        let mut earlier = time;
        while let Some(bucket) = straddling(earlier) {
            earlier = bucket.first / 1000 * 1000;
        }
        let mut later = time;
        while let Some(bucket) = straddling(later) {
            later = (bucket.last + 1).next_multiple_of(1000);
        }
        return Err(format!(
            "the usage around {} is stored as one sum, so a report cannot {edge} there; {edge} it at {} or at {}, or use UTC days",
            text(time),
            text(earlier),
            text(later)
        ));
    }
    Ok(())
}
