//! Rates as people write them.

use std::{str::FromStr, time::Duration};

use super::{
    algorithm::Algorithm,
    period::{self, number, split_number},
    rate::Quota,
};
use crate::model::error::{ConfigError, quote};

const RATE_FORM: &str = r#"write a count and a period, such as "100/min", "5/15min" or "unlimited""#;

/// Reads rates such as `10/s`, `5/15min`, `1_000/day`, `100 per minute` and `unlimited`.
///
/// An algorithm and a burst may follow: `100/min fixed-window`, `5/s leaky-bucket burst 50`. A burst alone, as
/// in `10/s burst 20`, makes a token bucket.
///
/// It also reads `3 concurrent`, `500 between 2026-01-15T00:00:00Z and 2026-02-15T00:00:00Z`, and with the
/// `calendar` feature, `10000/month`, `30000/quarter`, `5/year` and `100/week in Europe/Berlin starts sunday at 06:00`.
/// Such a billing period can end in `credits 500 spent 120`, and in `overage 2000` or `overage unlimited`.
impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let Rate { plain, shape, amounts } = text.parse()?;
        shape
            .apply(plain)
            .and_then(|quota| amounts.apply(quota))
            .map_err(|error| ConfigError::invalid("rate", text, error))
    }
}

impl Quota {
    /// Reads another `rate` for this quota's limit, as an override does. It keeps the algorithm, the billing period's
    /// window, credits and overage, and a burst that differs from the limit, unless the text states its own.
    ///
    /// ```
    /// # use tower_weir::Quota;
    /// let quota: Quota = "100/min fixed-window".parse()?;
    /// assert_eq!(quota.with_rate("5000/min")?, "5000/min fixed-window".parse()?);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the text is no rate, or does not go with what it keeps.
    pub fn with_rate(self, rate: &str) -> Result<Self, ConfigError> {
        let algorithm = (!self.has_own_algorithm()).then_some(self.algorithm());
        rate.parse::<Rate>()?.overriding(self, Shape { algorithm, burst: self.own_burst() })
    }
}

impl Rate {
    /// The quota of an override, which has its `limit`'s calendar and `shape` but for what it states itself.
    pub(crate) fn overriding(self, limit: Quota, shape: Shape) -> Result<Quota, ConfigError> {
        let shape = match self.shape {
            own if self.plain.has_own_algorithm() => own,
            Shape { algorithm: None, burst: None } => {
                Shape { algorithm: shape.algorithm.filter(|it| *it != Algorithm::Concurrent), ..shape }
            }
            Shape { algorithm: None, burst } => {
                Shape { algorithm: shape.algorithm.filter(|it| it.is_bucket()), burst }
            }
            own => own,
        };
        let quota = shape.apply(self.plain)?;
        #[cfg(feature = "calendar")]
        let quota = quota.on_calendar_of(limit);
        Ok(self.amounts.apply(quota)?.in_place_of(limit))
    }
}

/// A quota as it was written, before what it leaves out is filled in.
pub(crate) struct Rate {
    pub(crate) plain: Quota,
    pub(crate) shape: Shape,
    pub(crate) amounts: Amounts,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) burst: Option<u64>,
}

impl Shape {
    pub(crate) fn apply(self, plain: Quota) -> Result<Quota, ConfigError> {
        let implied = if self.burst.is_some() { Algorithm::TokenBucket } else { plain.algorithm() };
        plain.shaped(self.algorithm.unwrap_or(implied), self.burst)
    }
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        period::refuse_capital_m(text).map_err(|problem| ConfigError::invalid("rate", text, problem))?;
        let lower = text.to_lowercase();
        let read = || {
            let (rest, clauses) = Clauses::split(lower.trim())?;
            let (rate, shape) = split_shape(rest);
            let plain = clauses.on_calendar(read_rate(rate)?).map_err(|error| error.to_string())?;
            Ok(Self { plain, shape: read_shape(shape)?, amounts: clauses.amounts()? })
        };
        read().map_err(|problem: String| ConfigError::invalid("rate", text, problem))
    }
}

/// Reads the rates that have no slash: `3 concurrent`, and `500 between START and END`.
fn read_without_period(text: &str) -> Option<Result<Quota, String>> {
    let (count, rest) = split_number(text);
    let limit = number(count)?;
    let quota = match rest.split_whitespace().collect::<Vec<_>>()[..] {
        ["concurrent"] => {
            u32::try_from(limit).map(Quota::concurrent).map_err(|_| format!("use up to {} slots", u32::MAX))
        }
        ["concurrent", ..] => {
            Err(format!("requests in flight take nothing more; write \"{limit} concurrent\""))
        }
        ["between", start, "and", end] => {
            match [start, end].map(|time| humantime::parse_rfc3339(&time.to_uppercase())) {
                [Ok(start), Ok(end)] => Quota::between(limit, start, end).map_err(|error| error.to_string()),
                _ => Err("write the two times in UTC, such as 2026-01-15T00:00:00Z".to_owned()),
            }
        }
        _ => return None,
    };
    Some(quota)
}

/// Reads `month`, `quarter` and `year`, which are no lengths of time.
#[cfg_attr(not(feature = "calendar"), allow(unused_variables))]
fn read_calendar(count: &str, per: &str) -> Option<Result<Quota, String>> {
    let ("" | "1", unit) = split_number(per) else { return None };
    let place = [&period::MONTH[..], &["quarter", "quarters", "qtr"], &period::YEAR]
        .iter()
        .position(|names| names.contains(&unit))?;
    #[cfg(not(feature = "calendar"))]
    return Some(Err(super::billing::NEEDS_CALENDAR.to_owned()));
    #[cfg(feature = "calendar")]
    {
        use super::calendar::{Calendar, Unit};
        let calendar = Calendar::new([Unit::Month, Unit::Quarter, Unit::Year][place]);
        let Some(limit) = number(count) else {
            let is_grouped = count.split([',', '.']).skip(1).all(|group| group.len() == 3);
            let fix = number(&count.replace([',', '.'], "")).filter(|_| is_grouped);
            let fix = fix.map(|digits| format!("; for {digits}, write \"{digits}/{calendar}\""));
            return Some(Err(format!(
                "the count must be a whole number, with no `,` or `.`{}",
                fix.unwrap_or_default()
            )));
        };
        Some(
            Quota::new(limit, Duration::from_secs(1))
                .map(|quota| quota.by(calendar))
                .map_err(|error| error.to_string()),
        )
    }
}

/// Splits `text` at the first word after the period's unit.
fn split_shape(text: &str) -> (&str, &str) {
    let Some((_, period)) = text.rsplit_once('/').or_else(|| text.rsplit_once("per")) else {
        return (text, "");
    };
    let after_unit = split_number(period).1.trim_start_matches(char::is_alphabetic);
    let shape = after_unit.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
    if shape.starts_with(char::is_alphabetic) {
        (&text[..text.len() - after_unit.len()], shape)
    } else {
        (text, "")
    }
}

fn read_shape(text: &str) -> Result<Shape, String> {
    let text = text.replace([',', '=', ':'], " ");
    let (before, burst, after) = match text.split_once("burst") {
        Some((before, rest)) => {
            let (digits, after) = split_number(rest);
            (
                before,
                Some(number(digits).ok_or(r#"write the burst as a whole number, such as "10/s burst 20""#)?),
                after,
            )
        }
        None => (text.as_str(), None, ""),
    };
    let name = before.split_whitespace().chain(after.split_whitespace()).collect::<Vec<_>>().join("-");
    let algorithm = (!name.is_empty()).then(|| name.parse::<Algorithm>());
    Ok(Shape { algorithm: algorithm.transpose().map_err(|error| error.to_string())?, burst })
}

fn read_rate(text: &str) -> Result<Quota, String> {
    if text == "unlimited" {
        return Ok(Quota::unlimited());
    }
    if let Some(quota) = read_without_period(text) {
        return quota;
    }
    if text.matches('/').count() + text.matches(" per ").count() > 1 && text.contains([';', ',', '&', '|']) {
        return Err(
            "a limit has one rate; write a [[limit]] or a `Rule` for each, and all of them apply".to_owned()
        );
    }
    let (count, per) = text.split_once('/').or_else(|| text.split_once("per")).ok_or(RATE_FORM)?;
    let (count, noun) = split_number(count.trim());
    if count.is_empty() || !["", "r", "req", "reqs", "request", "requests"].contains(&noun) {
        return Err(RATE_FORM.to_owned());
    }
    if let Some(quota) = read_calendar(count, per.trim()) {
        return quota;
    }
    let period = period::read(per.trim(), Some(1)).map_err(|problem| match per.trim() {
        unit @ ("monthly" | "quarterly" | "yearly") => {
            format!("write \"{count}/{}\"", unit.trim_end_matches("ly"))
        }
        _ => problem,
    })?;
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
                // 1.5 is 15 over 10, and the fix is that fraction in its lowest terms: 3 in 2 periods.
                let common =
                    (1..=scale.min(1000)).rfind(|n| scale % n == 0 && digits % u64::from(*n) == 0)?;
                let fix = written(digits / u64::from(common), scale / common)?;
                Some(format!("the count must be whole; write {fix}"))
            }
        }
    };
    advice().unwrap_or_else(|| format!("the count must be a whole number up to 10^12; {RATE_FORM}"))
}

/// Each clause's word, and an example of its value.
const WORDS: [(&str, &str); 6] = [
    ("in", "Europe/Berlin"),
    ("starts", "15"),
    ("at", "06:00"),
    ("credits", "500"),
    ("spent", "120"),
    ("overage", "2000"),
];

pub(super) struct Clauses<'a>([Option<&'a str>; 6]);

/// Credits, spent credits and overage, as they were written. They need the calendar, which may come later.
#[derive(Clone, Copy)]
pub(crate) struct Amounts([Option<u64>; 3]);

impl<'a> Clauses<'a> {
    /// Splits them off the end of `text`, which is in lower case.
    pub(super) fn split(mut text: &'a str) -> Result<(&'a str, Self), String> {
        let last_word = |text: &'a str| {
            let (before, word) = text.rsplit_once(char::is_whitespace)?;
            Some((before.trim_end_matches(|c: char| c == ',' || c.is_whitespace()), word))
        };
        let mut values = [None; 6];
        while let Some((before, value)) = last_word(text)
            && let Some((before, word)) = last_word(before)
            && let Some(place) = WORDS.iter().position(|(known, _)| *known == word)
        {
            if values[place].replace(value).is_some() {
                return Err(format!("it says `{word}` twice; remove one"));
            }
            text = before;
        }
        let is_left = |word: &str| {
            text.split(|c: char| !c.is_alphabetic())
                .any(|left| left == word || word.strip_suffix('s') == Some(left))
        };
        match WORDS[2..].iter().find(|(word, _)| is_left(word)) {
            Some((word, example)) => {
                Err(format!("write `{word}` and then one value, as in \"1000/month {word} {example}\""))
            }
            None => Ok((text, Self(values))),
        }
    }

    #[cfg(feature = "calendar")]
    pub(super) fn on_calendar(&self, quota: Quota) -> Result<Quota, ConfigError> {
        let [zone, day, time, ..] = self.0;
        let quota = zone.map_or(Ok(quota), |zone| quota.in_zone(zone))?;
        let quota = day.map_or(Ok(quota), |day| quota.starting_on(day))?;
        time.map_or(Ok(quota), |time| quota.starting_at(time))
    }

    #[cfg(not(feature = "calendar"))]
    pub(super) fn on_calendar(&self, quota: Quota) -> Result<Quota, ConfigError> {
        let [zone, day, time, ..] = self.0;
        zone.or(day).or(time).map_or(Ok(quota), |_| Err(ConfigError::new(super::billing::NEEDS_CALENDAR)))
    }

    pub(super) fn amounts(&self) -> Result<Amounts, String> {
        let read = |place: usize| {
            match (WORDS[place], self.0[place]) {
            (_, None) => Ok(None),
            (("overage", _), Some("unlimited")) => Ok(Some(u64::MAX)),
            ((word, example), Some(value)) => number(value).map(Some).ok_or_else(|| {
                format!("`{word}` takes a whole number with no `,` or `.`, such as {example}; only overage can be unlimited")
            }),
        }
        };
        Ok(Amounts([read(3)?, read(4)?, read(5)?]))
    }
}

impl Amounts {
    pub(crate) fn apply(self, quota: Quota) -> Result<Quota, ConfigError> {
        let [credits, spent, overage] = self.0;
        if quota.is_unlimited() && self.0 != [None; 3] {
            return Err(ConfigError::new(
                "\"unlimited\" counts nothing; to count without a limit, write \"0/month overage unlimited\"",
            ));
        }
        let quota = credits.map_or(Ok(quota), |credits| quota.with_credits(credits))?;
        let quota = spent.map_or(Ok(quota), |spent| quota.with_credits_spent(spent))?;
        overage.map_or(Ok(quota), |units| quota.with_overage(units))
    }
}
