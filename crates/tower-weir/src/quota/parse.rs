//! Rates as people write them.

use std::{str::FromStr, time::Duration};

use super::{
    algorithm::Algorithm,
    period::{self, number, split_number},
    rate::Quota,
};
use crate::error::{ConfigError, quote};

const RATE_FORM: &str = r#"write a count and a period, such as "100/min", "5/15min" or "unlimited""#;

/// Reads rates such as `10/s`, `5/15min`, `1_000/day`, `100 per minute` and `unlimited`.
///
/// An algorithm and a burst may follow: `100/min fixed-window`, `5/s leaky-bucket burst 50`. A burst alone, as
/// in `10/s burst 20`, makes a token bucket.
impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let Rate { plain, shape } = text.parse()?;
        shape.apply(plain).map_err(|error| ConfigError::invalid("rate", text, error))
    }
}

/// A quota as it was written, before what it leaves out is filled in.
pub(crate) struct Rate {
    pub(crate) plain: Quota,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) burst: Option<u64>,
}

impl Shape {
    pub(crate) fn apply(self, plain: Quota) -> Result<Quota, ConfigError> {
        let implied = if self.burst.is_some() { Algorithm::TokenBucket } else { Algorithm::default() };
        plain.shaped(self.algorithm.unwrap_or(implied), self.burst)
    }
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let lower = text.to_lowercase();
        let (rate, shape) = split_shape(lower.trim());
        let read = || Ok(Self { plain: read_rate(rate)?, shape: read_shape(shape)? });
        read().map_err(|problem: String| ConfigError::invalid("rate", text, problem))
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
    let period = period::read(per.trim(), Some(1))?;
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
