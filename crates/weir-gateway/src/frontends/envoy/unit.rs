//! Envoy's units of time.

use std::time::Duration;

use tower_weir::{Algorithm, ConfigError, Quota};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Unit {
    pub(super) name: &'static str,
    /// Its number in Envoy's messages.
    pub(super) number: i32,
    seconds: u64,
}

const DAY: u64 = 86_400;
const MONTH: Unit = Unit { name: "month", number: 5, seconds: 30 * DAY };
pub(super) const UNITS: [Unit; 7] = [
    Unit { name: "second", number: 1, seconds: 1 },
    Unit { name: "minute", number: 2, seconds: 60 },
    Unit { name: "hour", number: 3, seconds: 3600 },
    Unit { name: "day", number: 4, seconds: DAY },
    Unit { name: "week", number: 7, seconds: 7 * DAY },
    MONTH,
    Unit { name: "year", number: 6, seconds: 365 * DAY },
];

impl Unit {
    pub(super) fn named(name: &str) -> Option<Self> {
        UNITS.into_iter().find(|unit| unit.name.eq_ignore_ascii_case(name.trim()))
    }

    pub(super) fn numbered(number: i32) -> Option<Self> {
        UNITS.into_iter().find(|unit| unit.number == number)
    }

    /// The largest unit that the period of `quota` is a multiple of, and that multiple.
    pub(super) fn of(quota: Quota) -> (Self, u64) {
        let seconds = quota.period().as_secs().max(1);
        let unit = UNITS.into_iter().rfind(|unit| seconds.is_multiple_of(unit.seconds)).unwrap_or(UNITS[0]);
        (unit, seconds / unit.seconds)
    }

    /// A fixed window of so many units, from the epoch. With `by_calendar`, one month is a calendar month.
    pub(super) fn window(
        self,
        requests: u32,
        multiplier: u32,
        by_calendar: bool,
    ) -> Result<Quota, ConfigError> {
        if by_calendar && self == MONTH && multiplier == 1 {
            return Ok(Quota::per_month(requests));
        }
        Quota::new(requests.into(), Duration::from_secs(self.seconds * u64::from(multiplier)))?
            .with_algorithm(Algorithm::FixedWindow)
    }
}
