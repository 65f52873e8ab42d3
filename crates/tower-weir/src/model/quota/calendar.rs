//! Days, weeks, months, quarters and years in a time zone.

use std::{cell::Cell, fmt};

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, Time},
    tz::TimeZone,
};
use parking_lot::RwLock;

use super::period::DAY_MS;
use crate::model::{error::ConfigError, words};

const WEEKDAYS: [(&str, u8); 7] = [
    ("monday", 1),
    ("tuesday", 2),
    ("wednesday", 3),
    ("thursday", 4),
    ("friday", 5),
    ("saturday", 6),
    ("sunday", 7),
];

/// The zones that quotas have named. A quota holds a place in this list, so that it stays `Copy`.
static ZONES: RwLock<Vec<TimeZone>> = RwLock::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Calendar {
    pub(super) unit: Unit,
    /// The day of the month, or of the week from Monday. The first is 1.
    starts: u8,
    /// The local time at which a window starts, in minutes.
    at: u16,
    /// A place in `ZONES`, or `None` for UTC.
    zone: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    Day,
    Week,
    Month,
    Quarter,
    Year,
}

impl Unit {
    pub(super) const fn nominal_ms(self) -> u64 {
        DAY_MS
            * match self {
                Self::Day => 1,
                Self::Week => 7,
                Self::Month => 30,
                Self::Quarter => 90,
                Self::Year => 365,
            }
    }
}

impl Calendar {
    pub(super) const fn new(unit: Unit) -> Self {
        Self { unit, starts: 1, at: 0, zone: None }
    }

    pub(super) fn in_zone(self, name: &str) -> Result<Self, ConfigError> {
        let zone = TimeZone::get(name.trim()).ok().filter(|zone| zone.iana_name().is_some());
        let zone = zone.ok_or_else(|| unknown_zone(name))?;
        if zone.iana_name() == Some("UTC") {
            return Ok(Self { zone: None, ..self });
        }
        let mut zones = ZONES.write();
        let place =
            zones.iter().position(|known| known.iana_name() == zone.iana_name()).unwrap_or_else(|| {
                zones.push(zone);
                zones.len() - 1
            });
        Ok(Self { zone: Some(place as u16), ..self })
    }

    pub(super) fn starting_on(self, day: &str) -> Result<Self, ConfigError> {
        let invalid = |fix| ConfigError::invalid("start", day, fix);
        let starts = match self.unit {
            Unit::Week => words::choose("weekday", day, &WEEKDAYS)?,
            Unit::Month | Unit::Quarter => (day.trim().parse().ok().filter(|day| (1..=31).contains(day)))
                .ok_or_else(|| invalid("a month starts on a day from 1 to 31, such as 15"))?,
            Unit::Day | Unit::Year => {
                return Err(invalid("only a week, a month or a quarter has one; leave it out"));
            }
        };
        Ok(Self { starts, ..self })
    }

    pub(super) fn starting_at(self, time: &str) -> Result<Self, ConfigError> {
        let read = Time::strptime("%H:%M", time.trim());
        let read = read.map_err(|_| {
            ConfigError::invalid("time of day", time, r#"write one from "00:00" to "23:59", such as "06:00""#)
        })?;
        Ok(Self { at: read.hour() as u16 * 60 + read.minute() as u16, ..self })
    }

    /// This calendar's zone and time for another unit, and its day if that has the same days.
    pub(super) fn for_unit(self, unit: Unit) -> Self {
        let by_month = |unit| matches!(unit, Unit::Month | Unit::Quarter);
        let has_same_days = unit == self.unit || by_month(unit) && by_month(self.unit);
        Self { unit, starts: if has_same_days { self.starts } else { 1 }, ..self }
    }

    pub(super) fn old_tag(self) -> Option<(&'static str, u8)> {
        match self.unit {
            Unit::Day => Some(("cd", 1)),
            Unit::Week => Some(("cw", 2)),
            Unit::Month => Some(("cm", 3)),
            Unit::Quarter => None,
            Unit::Year => Some(("cy", 4)),
        }
    }

    /// The edges of the window that holds `at`, and of its two neighbours.
    pub(super) fn edges(self, at: i64) -> Option<[i64; 4]> {
        thread_local! {
            /// One decision asks several times, and the next one usually asks the same.
            static LATEST: Cell<Option<(Calendar, [i64; 4])>> = const { Cell::new(None) };
        }
        if let Some((_, edges)) =
            LATEST.get().filter(|(known, edges)| *known == self && (edges[1]..edges[2]).contains(&at))
        {
            return Some(edges);
        }
        let zone = self.zone();
        let today = zone.to_datetime(Timestamp::from_millisecond(at).ok()?).date();
        let edge = |n| {
            let start = self.first_day(today, n)?.at((self.at / 60) as i8, (self.at % 60) as i8, 0, 0);
            Some(start.to_zoned_datetime(zone.clone()).ok()?.timestamp().as_millisecond())
        };
        let mut all: Vec<i64> = (-3..=4).map(edge).collect::<Option<_>>()?;
        // A zone that crosses the date line skips a day.
        all.dedup();
        let edges = *all.get(all.partition_point(|&edge| edge <= at).checked_sub(2)?..)?.first_chunk()?;
        LATEST.set(Some((self, edges)));
        Some(edges)
    }

    /// The first day of the window that starts `n` units after the one in which `today` is.
    fn first_day(self, today: Date, n: i32) -> Option<Date> {
        let starts = self.starts as i8;
        match self.unit {
            Unit::Day => today.checked_add(n.days()),
            Unit::Week => {
                today.checked_add((7 * n + i32::from(starts - today.weekday().to_monday_one_offset())).days())
            }
            Unit::Month | Unit::Quarter => {
                let months =
                    if self.unit == Unit::Month { n } else { 3 * n - i32::from(today.month() - 1) % 3 };
                let month = today.first_of_month().checked_add(months.months()).ok()?;
                month.with().day(starts.min(month.days_in_month())).build()
            }
            Unit::Year => today.first_of_year().checked_add(n.years()),
        }
        .ok()
    }

    fn zone(self) -> TimeZone {
        self.zone.and_then(|place| ZONES.read().get(usize::from(place)).cloned()).unwrap_or(TimeZone::UTC)
    }
}

fn unknown_zone(name: &str) -> ConfigError {
    let typed = name.trim().chars().take(64).collect::<String>().to_lowercase().replace(' ', "_");
    let distance = |known: &str| {
        let known = known.to_lowercase();
        let city = known.rsplit('/').next().unwrap_or_default();
        strsim::damerau_levenshtein(&typed, &known).min(strsim::damerau_levenshtein(&typed, city))
    };
    let nearest = jiff::tz::db().available().map(|known| (distance(known.as_str()), known.to_string())).min();
    let fix = match nearest.filter(|(distance, _)| *distance <= typed.len() / 5) {
        Some((_, known)) => format!("did you mean {known:?}?"),
        None => r#"write an IANA name, such as "Europe/Berlin" or "UTC""#.to_owned(),
    };
    ConfigError::quoting(name, |name| format!("unknown time zone {name}; {fix}"))
}

/// As a rate writes it after its slash.
impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["day", "week", "month", "quarter", "year"][self.unit as usize])?;
        // Without a zone, a day or a week would be read as a length of time.
        if self.zone.is_some() || matches!(self.unit, Unit::Day | Unit::Week) {
            write!(f, " in {}", self.zone().iana_name().unwrap_or("UTC"))?;
        }
        match (self.unit, self.starts) {
            (_, 1) => Ok(()),
            (Unit::Week, day) => write!(f, " starts {}", WEEKDAYS[usize::from(day) - 1].0),
            (_, day) => write!(f, " starts {day}"),
        }?;
        match self.at {
            0 => Ok(()),
            at => write!(f, " at {:02}:{:02}", at / 60, at % 60),
        }
    }
}
