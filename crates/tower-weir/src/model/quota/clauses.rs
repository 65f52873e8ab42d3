//! The clauses that can end a rate, such as `in Europe/Berlin` and `credits 500`, in any order.

use super::{period::number, rate::Quota};
use crate::model::error::ConfigError;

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
