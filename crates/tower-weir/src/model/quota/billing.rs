//! The quotas that follow a bill: between two times, or by the calendar.

use std::time::{Duration, SystemTime};

#[cfg(feature = "calendar")]
use super::calendar::{Calendar, Unit};
use super::{algorithm::Algorithm, cycle::Cycle, period::DAY_MS, rate::Quota};
use crate::model::{clock::LATEST_MS, error::ConfigError};

impl Quota {
    /// `limit` units from `start` until `end`, as your billing system gives them.
    ///
    /// Windows of the same length go on before and after, so a record that is renewed late locks nobody out.
    /// A moved end keeps the count.
    ///
    /// # Errors
    ///
    /// If the limit is out of range, or `end` is not from 1 ms to ten years after `start`.
    pub fn between(limit: u64, start: SystemTime, end: SystemTime) -> Result<Self, ConfigError> {
        let ms = |time: SystemTime| {
            let ms = time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis();
            u64::try_from(ms).ok().filter(|ms| *ms < LATEST_MS)
        };
        match (ms(start), ms(end)) {
            (Some(start), Some(end)) if (start + 1..=start + 3660 * DAY_MS).contains(&end) => {
                Ok(Self::new(limit, Duration::from_secs(1))?.in_cycle(Cycle::From(start), end - start))
            }
            _ => Err(ConfigError::new(
                "a billing cycle must start after 1970, and end from 1 ms to ten years later; check the order of the \
                 two times, and their unit",
            )),
        }
    }

    const fn in_cycle(self, cycle: Cycle, period_ms: u64) -> Self {
        Self { algorithm: Algorithm::FixedWindow, cycle: Some(cycle), period_ms, ..self }
    }
}

#[cfg(feature = "calendar")]
impl Quota {
    /// `limit` units in each calendar month, in UTC.
    ///
    /// ```
    /// # use tower_weir::Quota;
    /// let plan = Quota::per_month(10_000).in_zone("Europe/Berlin")?.starting_on(15)?;
    /// assert_eq!(plan, "10000/month in Europe/Berlin starts 15".parse()?);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub const fn per_month(limit: u32) -> Self {
        Self::per_day(limit).by(Calendar::new(Unit::Month))
    }

    /// `limit` units in each calendar year, in UTC.
    pub const fn per_year(limit: u32) -> Self {
        Self::per_day(limit).by(Calendar::new(Unit::Year))
    }

    /// Starts each window at midnight in this IANA time `zone`. A day or a week then follows the calendar too.
    ///
    /// # Errors
    ///
    /// If the zone is unknown, or the quota is not a window of one day, week, month or year.
    pub fn in_zone(self, zone: &str) -> Result<Self, ConfigError> {
        self.with_calendar(|calendar| calendar.in_zone(zone))
    }

    /// Starts each month on this `day`, from 1 to 31, or each week on a weekday such as `"sunday"`. A month that
    /// lacks the day starts on its last.
    ///
    /// # Errors
    ///
    /// If there is no such day, or the quota is not a window of one week or month.
    pub fn starting_on(self, day: impl std::fmt::Display) -> Result<Self, ConfigError> {
        self.with_calendar(|calendar| calendar.starting_on(&day.to_string()))
    }

    pub(crate) fn with_calendar(
        self,
        change: impl FnOnce(Calendar) -> Result<Calendar, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let is_window = matches!(self.algorithm, Algorithm::SlidingWindow | Algorithm::FixedWindow);
        let unit = [Unit::Day, Unit::Week].into_iter().find(|unit| unit.nominal_ms() == self.period_ms);
        let calendar = match (self.cycle, unit) {
            (Some(Cycle::Calendar(calendar)), _) => calendar,
            (None, Some(unit)) if is_window => Calendar::new(unit),
            _ if self.is_unlimited() => return change(Calendar::new(Unit::Month)).map(|_| self),
            _ => {
                return Err(ConfigError::new(format!(
                    "\"{self}\" cannot follow the calendar; use a rate for one day, week, month or year, with no algorithm"
                )));
            }
        };
        Ok(self.by(change(calendar)?))
    }

    /// This quota on the calendar of a `limit`'s, if it can be and names none of its own.
    pub(super) fn on_calendar_of(self, limit: Self) -> Self {
        let Some(Cycle::Calendar(theirs)) = limit.cycle else { return self };
        let adopt =
            |own: Calendar| Ok(if own == Calendar::new(own.unit) { theirs.for_unit(own.unit) } else { own });
        self.with_calendar(adopt).unwrap_or(self)
    }

    pub(super) const fn by(self, calendar: Calendar) -> Self {
        self.in_cycle(Cycle::Calendar(calendar), calendar.unit.nominal_ms())
    }
}

/// The error for a rate that follows the calendar.
#[cfg(not(feature = "calendar"))]
pub(crate) const NEEDS_CALENDAR: &str = "this needs tower-weir's `calendar` feature; enable it in Cargo.toml";
