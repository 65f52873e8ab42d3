//! Settings in the rules file's words, for an application's own configuration.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, Visitor},
};

use crate::{
    limiter::{Day, Report, Usage},
    model::{Algorithm, ConfigError, FailurePolicy, Quota, Word},
    rules::{HeaderStyle, MissingKey, Mode},
};

/// Reads a `T` from its text. The example is for the error about any other kind of value.
struct Text<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = ConfigError>> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "text such as {:?}", self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// As text, with the algorithm and the burst: `"10/s burst 20"`.
impl Serialize for Quota {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Text("100/min", PhantomData))
    }
}

macro_rules! as_word {
    ($($setting:ty),*) => {$(
        impl Serialize for $setting {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.word())
            }
        }

        impl<'de> Deserialize<'de> for $setting {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(Text(Self::default().word(), PhantomData))
            }
        }
    )*};
}

as_word!(Algorithm, FailurePolicy, HeaderStyle, MissingKey, Mode);

/// What a client may see of its own usage, so without the key. `remaining` is null if it is unlimited. A quota with
/// credits or overage adds `credits` and `overage`.
///
/// ```json
/// { "limit": "api", "quota": "100/min", "used": 1, "remaining": 99, "reset_ms": 60000, "blocked_ms": null }
/// ```
impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Usage<'a> {
            limit: &'a str,
            quota: Quota,
            used: u64,
            remaining: Option<u64>,
            reset_ms: u64,
            blocked_ms: Option<u64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            credits: Option<u64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            overage: Option<u64>,
        }
        let quota = self.limit().quota();
        let usage = Usage {
            limit: self.limit().name(),
            quota,
            used: self.used(),
            remaining: (!quota.is_unlimited() && !quota.is_uncapped()).then(|| self.remaining()),
            reset_ms: self.reset().as_millis() as u64,
            blocked_ms: self.blocked_for().map(|time| time.as_millis() as u64),
            credits: quota.has_extras().then(|| self.credits()),
            overage: quota.has_extras().then(|| self.overage()),
        };
        usage.serialize(serializer)
    }
}

/// `undated_credits` is left out if it is 0.
///
/// ```json
/// { "key": "id:acme", "from": "2026-01-01T00:00:00Z", "to": "2026-02-01T00:00:00Z", "units": 1000, "credits": 200,
///   "restored": 0, "days": [{ "date": "2026-01-15", "units": 1000, "credits": 200 }] }
/// ```
impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Report<'a> {
            key: &'a str,
            from: String,
            to: String,
            units: u64,
            credits: u64,
            restored: u64,
            #[serde(skip_serializing_if = "Option::is_none")]
            undated_credits: Option<u64>,
            days: Vec<&'a Day>,
        }
        let text = |time| humantime::format_rfc3339_millis(time).to_string().replace(".000Z", "Z");
        let report = Report {
            key: self.key().as_str(),
            from: text(self.time().start),
            to: text(self.time().end),
            units: self.units(),
            credits: self.credits(),
            restored: self.restored(),
            undated_credits: Some(self.undated_credits()).filter(|credits| *credits > 0),
            days: self.days().collect(),
        };
        report.serialize(serializer)
    }
}

/// Merged days add their `length`.
impl Serialize for Day {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Day {
            date: String,
            #[serde(skip_serializing_if = "Option::is_none")]
            length: Option<u64>,
            units: u64,
            credits: u64,
        }
        let length = Some(self.length()).filter(|length| *length > 1);
        Day { date: self.date(), length, units: self.units(), credits: self.credits() }.serialize(serializer)
    }
}
