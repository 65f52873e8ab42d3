//! Lengths of time, and numbers, as people write them.

use std::time::Duration;

use crate::model::error::ConfigError;

pub(crate) const DAY_MS: u64 = 86_400_000;

/// Each unit in milliseconds, with its spellings. The first is the one that Weir writes.
const UNITS: [(u64, &[&str]); 6] = [
    (1, &["ms", "msec", "millisecond", "milliseconds"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000, &["min", "m", "mins", "minute", "minutes"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (DAY_MS, &["d", "day", "days"]),
    (7 * DAY_MS, &["w", "week", "weeks"]),
];

pub(super) const MONTH: [&str; 5] = ["month", "months", "mo", "mos", "mon"];
pub(super) const YEAR: [&str; 5] = ["year", "years", "y", "yr", "yrs"];

/// Reads a duration such as `250ms`, `60s` or `15 minutes`, as the rules file writes them.
///
/// # Errors
///
/// If the text is not a whole number and a unit, from 1 ms to 366 days.
#[cfg(feature = "toml")]
pub fn duration(text: &str) -> Result<Duration, ConfigError> {
    let invalid = |problem: &dyn std::fmt::Display| ConfigError::invalid("duration", text, problem);
    refuse_capital_m(text).map_err(|problem| invalid(&problem))?;
    let time = read(text.to_lowercase().trim(), None).map_err(|problem| invalid(&problem))?;
    whole_ms("duration", time).map_err(|error| invalid(&error))?;
    Ok(time)
}

/// Checks a period or a block time, and rounds it up to whole milliseconds.
pub(crate) fn whole_ms(what: &str, time: Duration) -> Result<u64, ConfigError> {
    match u64::try_from(time.as_nanos().div_ceil(1_000_000)) {
        Ok(ms) if (1..=366 * DAY_MS).contains(&ms) => Ok(ms),
        _ => Err(ConfigError::new(format!("a {what} of {time:?} is out of range; use 1 ms to 366 days"))),
    }
}

/// `ms` as a count of the largest unit that divides it.
pub(super) fn largest_unit(ms: u64) -> (u64, &'static str) {
    let unit = UNITS[..5].iter().rfind(|(size, _)| ms.is_multiple_of(*size));
    unit.map_or((ms, "ms"), |(size, names)| (ms / size, names[0]))
}

/// Reads a count and a unit, in lower case. Without a count, the `default_count` applies.
pub(super) fn read(text: &str, default_count: Option<u64>) -> Result<Duration, String> {
    let (count, unit) = split_number(text);
    let count = if count.is_empty() { default_count } else { number(count) };
    let size = UNITS.iter().find(|(_, names)| names.contains(&unit));
    match (count, size) {
        (Some(count), Some((size, _))) => Ok(Duration::from_millis(count.saturating_mul(*size))),
        (Some(count), _) if MONTH.contains(&unit) => Err(in_days("months", count.saturating_mul(30))),
        (Some(count), _) if YEAR.contains(&unit) => Err(in_days("years", count.saturating_mul(365))),
        _ => {
            Err(r#"write the time as a whole number and a unit (ms, s, min, h, d), such as "15min""#
                .to_owned())
        }
    }
}

/// The advice for a time in `units` that comes to about so many `days`.
fn in_days(units: &str, days: u64) -> String {
    match days {
        ..=366 => format!("{units} differ in length; write the time as \"{days}d\""),
        _ => "the longest time is \"366d\"; a rate for up to ten years is written \"COUNT between START and END\"".to_owned(),
    }
}

/// Other tools write months so, and letter case means nothing anywhere else in a time.
pub(super) fn refuse_capital_m(text: &str) -> Result<(), &'static str> {
    match text.split(|c: char| !c.is_alphabetic()).any(|word| word == "M") {
        true => Err(
            r#"`M` could be minutes, months or millions; write "min", or in a rate "month" or all the digits"#,
        ),
        false => Ok(()),
    }
}

/// Splits `text` after what looks like a number, and trims both parts.
pub(super) fn split_number(text: &str) -> (&str, &str) {
    let numeric = |c: char| c.is_ascii_digit() || c.is_whitespace() || "_,.".contains(c);
    let (count, rest) = text.split_at(text.find(|c| !numeric(c)).unwrap_or(text.len()));
    (count.trim(), rest.trim())
}

/// Digits, in groups if wished: `1_000` or `1 000`. A space must have three digits after it, as `1 0` is likely a slip.
pub(super) fn number(text: &str) -> Option<u64> {
    let mut groups = text.split(char::is_whitespace);
    let mut digits = groups.next()?.to_owned();
    for group in groups {
        digits.push_str((group.len() == 3).then_some(group)?);
    }
    digits.replace('_', "").parse().ok()
}
