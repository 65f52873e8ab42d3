//! The quotas that are billing periods: between two times or by the calendar, with their credits and overage.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

#[cfg(feature = "calendar")]
use super::calendar::{Calendar, Unit};
use super::{
    algorithm::Algorithm,
    cycle::Cycle,
    extras::{ENDLESS, Extras},
    kind::Kind,
    period::DAY_MS,
    rate::{MAX_LIMIT, MAX_UNITS, Quota},
};
use crate::model::{
    clock::{LATEST_MS, since_epoch, to_time},
    error::ConfigError,
};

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

    /// For a billing period or a fixed window, the one that holds this `time`.
    pub fn window_at(&self, time: SystemTime) -> Option<Range<SystemTime>> {
        let window = (self.algorithm() == Algorithm::FixedWindow).then(|| self.window(since_epoch(time)))?;
        Some(to_time(window.start)..to_time(window.end))
    }

    /// This override's quota for a key that would have the `usual` one. A billing period keeps the window, the credits and
    /// the overage of that, but for those that it names.
    pub(crate) fn in_place_of(self, usual: Self) -> Self {
        if !self.is_billing_period() || !usual.is_billing_period() {
            return self;
        }
        #[cfg(feature = "calendar")]
        let own = match (self.cycle(), usual.cycle()) {
            // A month's units must not have to last for a yearly subscription, nor a year's come again each month.
            (Some(Cycle::Calendar(own)), Some(cycle @ Cycle::From(_)))
                if own == Calendar::new(own.unit)
                    && (2 * self.period_ms / 5..=3 * self.period_ms / 2).contains(&usual.period_ms) =>
            {
                self.in_cycle(cycle, usual.period_ms)
            }
            _ => self.on_calendar_of(usual),
        };
        #[cfg(not(feature = "calendar"))]
        let own = self;
        own.changing_extras(self.extras().or(usual.extras()))
    }

    /// The same override in a form that still counts in the history, if the `usual` quota is a billing period. An override
    /// must never take usage off an invoice.
    pub(crate) fn metered_as(self, usual: Self) -> Self {
        let extras = |overage| Extras {
            credits: 0,
            overage,
            names_credits: true,
            names_overage: true,
            ..usual.extras()
        };
        match self.kind {
            _ if !usual.is_billing_period() => self,
            _ if self.is_unlimited() => {
                Self { limit: MAX_LIMIT, burst: MAX_LIMIT, ..usual.changing_extras(extras(ENDLESS)) }
            }
            // New live overrides of these two kinds are refused, but an earlier release may have stored one.
            Kind::Rate(_) => {
                let windows = self.in_cycle(Cycle::From(0), self.period_ms);
                Self { burst: self.limit, ..windows.changing_extras(extras(0)) }
            }
            Kind::Slots => usual,
            Kind::BillingPeriod { .. } => self,
        }
    }

    /// Whether this is a billing period under the override `unlimited`.
    pub(crate) fn is_uncapped(&self) -> bool {
        self.limit == MAX_LIMIT && self.extras().overage == ENDLESS
    }

    /// The plan that splits pending usage from this `time`, which was admitted under this quota. The `newest` plan only
    /// does so for the window that it is in force in `now`.
    pub(crate) fn for_pending_usage(self, newest: Self, time: u64, now: u64) -> Self {
        let is_current = newest.credits() > 0 && self.window(time).start == newest.window(now).start;
        if is_current && !self.is_uncapped() { newest } else { self }
    }

    /// For a billing period that state format 1 had, the tag of its keys there, and that tag's number in the script.
    pub(crate) fn old_tag(&self) -> Option<(&'static str, u8)> {
        self.cycle()?.old_tag()
    }

    /// For how many milliseconds a history keeps what was used.
    pub(crate) fn remembers_ms(&self) -> u64 {
        (400 * DAY_MS).max(2 * self.period_ms)
    }

    const fn in_cycle(self, cycle: Cycle, period_ms: u64) -> Self {
        Self { kind: Kind::BillingPeriod { cycle, extras: self.extras() }, period_ms, ..self }
    }
}

impl Quota {
    /// Lets a billing period that has used up its limit go on with prepaid `credits`, which never expire.
    ///
    /// Give all that the customer has ever bought. The store keeps only how many were spent, so a top-up is a higher
    /// number here, and cannot be applied twice.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// # let (start, end) = (SystemTime::now(), SystemTime::now() + Duration::from_secs(30 * 86_400));
    /// let plan = Quota::between(1000, start, end)?.with_credits(500)?.with_overage(2000)?;
    /// let charge = Charge::new(&Limit::new("tokens", plan), &Key::id("acme")).cost(1600);
    ///
    /// let usage = &Limiter::in_memory().record([charge]).await?[0];
    /// assert_eq!((usage.used(), usage.credits(), usage.overage()), (1100, 0, 100));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the quota is no billing period, or the number is over 10<sup>14</sup>.
    pub fn with_credits(self, credits: u64) -> Result<Self, ConfigError> {
        self.with_extras(Extras {
            credits: in_range("credits", credits)?,
            names_credits: true,
            ..self.extras()
        })
    }

    /// Says that so many credits are gone, to a store that has not seen as many spent. Save [`Usage::credits_spent`](crate::Usage::credits_spent) with each
    /// invoice and give it here, and a store that loses its data gives back only those that were spent since.
    ///
    /// # Errors
    ///
    /// As for [`with_credits`](Self::with_credits).
    pub fn with_credits_spent(self, spent: u64) -> Result<Self, ConfigError> {
        self.with_extras(Extras { spent: in_range("spent credits", spent)?, ..self.extras() })
    }

    /// Admits so many more `units` in each billing period, once its limit and any credits are used up. `u64::MAX` admits
    /// everything, and still counts it.
    ///
    /// # Errors
    ///
    /// As for [`with_credits`](Self::with_credits).
    pub fn with_overage(self, units: u64) -> Result<Self, ConfigError> {
        let overage = if units == u64::MAX { ENDLESS } else { in_range("units of overage", units)? };
        self.with_extras(Extras { overage, names_overage: true, ..self.extras() })
    }

    /// All the credits that were ever bought.
    pub const fn credits(&self) -> u64 {
        self.extras().credits
    }

    /// The units that each period admits past its limit; `u64::MAX` if unlimited.
    pub const fn overage(&self) -> u64 {
        if self.extras().overage == ENDLESS { u64::MAX } else { self.extras().overage }
    }

    /// The total of spent credits that the application saved.
    pub(crate) const fn credits_spent(&self) -> u64 {
        self.extras().spent
    }

    /// Whether a charge or a refund under this quota can change the spent credits.
    pub(crate) const fn has_credits(&self) -> bool {
        self.extras().credits > 0 || self.extras().spent > 0
    }

    pub(crate) const fn has_extras(&self) -> bool {
        self.extras().credits > 0 || self.extras().overage > 0
    }

    /// The most that counts as used without being debt.
    pub(crate) const fn ceiling(&self) -> u64 {
        self.burst + self.extras().overage
    }

    /// The most that an idle key admits at once.
    pub(crate) const fn capacity(&self) -> u64 {
        self.ceiling() + self.extras().credits
    }

    fn with_extras(self, extras: Extras) -> Result<Self, ConfigError> {
        if self.is_unlimited() && extras.overage > 0 {
            return Err(ConfigError::new(
                "an unlimited quota counts nothing, so it has no overage; to count without a limit, give an unlimited overage to a billing period",
            ));
        }
        if self.is_unlimited() {
            return Ok(self);
        }
        let Kind::BillingPeriod { cycle, .. } = self.kind else {
            return Err(ConfigError::new(format!(
                "credits and overage need a billing period, and \"{self}\" is none; write a rate such as \"1000/month\" or \
                 \"1000/day in UTC\", or use `Quota::between`"
            )));
        };
        Ok(Self { kind: Kind::BillingPeriod { cycle, extras }, ..self })
    }
}

fn in_range(what: &str, units: u64) -> Result<u64, ConfigError> {
    match units {
        ..=MAX_UNITS => Ok(units),
        _ => Err(ConfigError::new(format!(
            "{units} {what} are out of range; use 0 to 10^14, or an unlimited overage"
        ))),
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

    /// `limit` units in each quarter, from January, April, July and October, in UTC.
    pub const fn per_quarter(limit: u32) -> Self {
        Self::per_day(limit).by(Calendar::new(Unit::Quarter))
    }

    /// `limit` units in each calendar year, in UTC.
    pub const fn per_year(limit: u32) -> Self {
        Self::per_day(limit).by(Calendar::new(Unit::Year))
    }

    /// Follows the dates and times of this IANA time `zone`. A day or a week then follows the calendar too.
    ///
    /// # Errors
    ///
    /// If the zone is unknown, or the quota is not a window of one day, week, month, quarter or year.
    pub fn in_zone(self, zone: &str) -> Result<Self, ConfigError> {
        self.with_calendar(|calendar| calendar.in_zone(zone))
    }

    /// Starts each month or quarter on this `day`, from 1 to 31, or each week on a weekday such as `"sunday"`. A month that
    /// lacks the day starts on its last.
    ///
    /// # Errors
    ///
    /// If there is no such day, or the quota is not a window of one week, month or quarter.
    pub fn starting_on(self, day: impl std::fmt::Display) -> Result<Self, ConfigError> {
        self.with_calendar(|calendar| calendar.starting_on(&day.to_string()))
    }

    /// Starts each window at this local `time`, such as `"06:00"`, and not at midnight.
    ///
    /// # Errors
    ///
    /// If that is no time of day, or the quota is not a window of one day, week, month, quarter or year.
    pub fn starting_at(self, time: &str) -> Result<Self, ConfigError> {
        self.with_calendar(|calendar| calendar.starting_at(time))
    }

    pub(crate) fn with_calendar(
        self,
        change: impl FnOnce(Calendar) -> Result<Calendar, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let is_window = matches!(self.algorithm(), Algorithm::SlidingWindow | Algorithm::FixedWindow);
        let unit = [Unit::Day, Unit::Week].into_iter().find(|unit| unit.nominal_ms() == self.period_ms);
        let calendar = match (self.cycle(), unit) {
            (Some(Cycle::Calendar(calendar)), _) => calendar,
            (None, Some(unit)) if is_window => Calendar::new(unit),
            _ if self.is_unlimited() => return change(Calendar::new(Unit::Month)).map(|_| self),
            _ => {
                return Err(ConfigError::new(format!(
                    "\"{self}\" cannot follow the calendar; use a rate for one day, week, month, quarter or year, with no algorithm"
                )));
            }
        };
        Ok(self.by(change(calendar)?))
    }

    /// This quota on the calendar of a `limit`'s, if it can be and names none of its own.
    pub(super) fn on_calendar_of(self, limit: Self) -> Self {
        let Some(Cycle::Calendar(theirs)) = limit.cycle() else { return self };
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
