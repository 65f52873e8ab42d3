//! Rates as people write them.

use std::{str::FromStr, time::Duration};

use super::{
    period::{self, number, split_number},
    rate::Quota,
};
use crate::error::{ConfigError, quote};

const RATE_FORM: &str = r#"write a count and a period, such as "100/min", "5/15min" or "unlimited""#;

/// Reads rates such as `10/s`, `5/15min`, `1_000/day`, `100 per minute` and `unlimited`.
impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        read_rate(text.to_lowercase().trim()).map_err(|problem| ConfigError::invalid("rate", text, problem))
    }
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
