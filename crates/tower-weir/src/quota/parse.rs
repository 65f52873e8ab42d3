//! Rates and durations as people write them.

use std::time::Duration;

use super::{DAY_MS, Quota};
use crate::{error::ConfigError, words::quote};

/// Each unit in milliseconds, with its spellings. The first is the one that Weir writes.
const UNITS: [(u64, &[&str]); 6] = [
    (1, &["ms", "msec", "millisecond", "milliseconds"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000, &["min", "m", "mins", "minute", "minutes"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (DAY_MS, &["d", "day", "days"]),
    (7 * DAY_MS, &["w", "week", "weeks"]),
];

const RATE_FORM: &str = r#"write a count and a period, such as "100/min", "5/15min" or "unlimited""#;

pub(super) fn rate(text: &str) -> Result<Quota, ConfigError> {
    read_rate(text.to_lowercase().trim())
        .map_err(|problem| ConfigError::new(format!("invalid rate {}: {problem}", quote(text))))
}

/// Reads a duration such as `250ms`, `60s` or `15 minutes`, as the rules file writes them.
///
/// # Errors
///
/// If the text is not a whole number and a unit, from 1 ms to 366 days.
#[cfg(feature = "toml")]
pub fn duration(text: &str) -> Result<Duration, ConfigError> {
    let read = || {
        let time = period(text.to_lowercase().trim(), None)?;
        super::whole_ms("duration", time).map_err(|error| error.to_string())?;
        Ok(time)
    };
    read().map_err(|problem: String| ConfigError::new(format!("invalid duration {}: {problem}", quote(text))))
}

/// `ms` as a count of the largest unit that divides it.
pub(super) fn largest_unit(ms: u64) -> (u64, &'static str) {
    let unit = UNITS[..5].iter().rfind(|(size, _)| ms.is_multiple_of(*size));
    unit.map_or((ms, "ms"), |(size, names)| (ms / size, names[0]))
}

fn read_rate(text: &str) -> Result<Quota, String> {
    if text == "unlimited" {
        return Ok(Quota::unlimited());
    }
    let (count, per) = text.split_once('/').or_else(|| text.split_once("per")).ok_or(RATE_FORM)?;
    let (count, noun) = split_number(count.trim());
    if count.is_empty() || !["", "r", "req", "reqs", "request", "requests"].contains(&noun) {
        return Err(RATE_FORM.to_owned());
    }
    let period = period(per.trim(), Some(1))?;
    let limit = number(count).ok_or_else(|| unclear_count(count, period))?;
    Quota::new(limit, period).map_err(|error| error.to_string())
}

/// Says how to write a count that has a separator in it.
fn unclear_count(count: &str, period: Duration) -> String {
    let written = |limit: u64, scale: u32| {
        let quota = Quota::new(limit, period.checked_mul(scale)?).ok()?;
        Some(quote(&quota.to_string()))
    };
    let advice = || {
        let (_, fraction) = count.rsplit_once([',', '.'])?;
        let digits = number(&count.replace([',', '.'], ""))?;
        match fraction.len() {
            3 => Some(format!("`,` and `.` are ambiguous; for {digits}, write {}", written(digits, 1)?)),
            places => {
                let scale = 10_u32.checked_pow(places.try_into().ok()?)?;
                let common =
                    (1..=scale.min(1000)).rfind(|n| scale % n == 0 && digits % u64::from(*n) == 0)?;
                let fix = written(digits / u64::from(common), scale / common)?;
                Some(format!("the count must be whole; write {fix}"))
            }
        }
    };
    advice().unwrap_or_else(|| format!("the count must be a whole number up to 10^12; {RATE_FORM}"))
}

fn period(text: &str, default_count: Option<u64>) -> Result<Duration, String> {
    let (count, unit) = split_number(text);
    let count = if count.is_empty() { default_count } else { number(count) };
    let size = UNITS.iter().find(|(_, names)| names.contains(&unit));
    match (count, size, unit.trim_end_matches('s')) {
        (Some(count), Some((size, _)), _) => Ok(Duration::from_millis(count.saturating_mul(*size))),
        (_, _, "month" | "mo" | "mon") => Err(r#"months differ in length; write "30d""#.to_owned()),
        (_, _, "year" | "y" | "yr") => Err(r#"years differ in length; write "365d""#.to_owned()),
        _ => {
            Err(r#"write the time as a whole number and a unit (ms, s, min, h, d), such as "15min""#
                .to_owned())
        }
    }
}

/// Splits `text` after what looks like a number, and trims both parts.
fn split_number(text: &str) -> (&str, &str) {
    let numeric = |c: char| c.is_ascii_digit() || c.is_whitespace() || "_,.".contains(c);
    let (count, rest) = text.split_at(text.find(|c| !numeric(c)).unwrap_or(text.len()));
    (count.trim(), rest.trim())
}

/// Digits, in groups if wished: `1_000` or `1 000`. With a space, `1 0` is more likely a slip.
fn number(text: &str) -> Option<u64> {
    let mut groups = text.split(char::is_whitespace);
    let mut digits = groups.next()?.to_owned();
    for group in groups {
        digits.push_str((group.len() == 3).then_some(group)?);
    }
    digits.replace('_', "").parse().ok()
}
