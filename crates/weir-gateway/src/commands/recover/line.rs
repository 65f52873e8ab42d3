//! Reads one line of usage from a log in tracing-subscriber's text or JSON format.
//!
//! A log also holds text that clients chose. So a line counts only if Weir's target stands where the line's own target does,
//! and only prefixes of a fixed shape may come before it. `replay` takes off more kinds of prefix, by guessing.

use std::{collections::HashMap, str::FromStr, time::SystemTime};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use tower_weir::{Key, Limit, internal::USAGE_TARGET};

use crate::commands::replay::without_colours;

type Fields = HashMap<String, String>;

pub(super) struct UsageLine {
    pub(super) id: String,
    pub(super) limit: Limit,
    pub(super) key: Key,
    /// A refund has negative units.
    pub(super) units: i64,
    pub(super) time: SystemTime,
    pub(super) is_in_doubt: bool,
    pub(super) logged_at: SystemTime,
}

/// Returns `None` for a line that is not Weir's own, and an error for one that is and cannot be read.
pub(super) fn read(line: &str) -> Option<Result<UsageLine, String>> {
    let fields = fields(line, true)?;
    Some(parse(&fields))
}

fn fields(line: &str, may_be_wrapped: bool) -> Option<Fields> {
    let line = without_colours(line);
    let line = without_prefixes(line.trim());
    if !line.starts_with('{') {
        return from_text(line);
    }
    let object: Map<String, Value> = serde_json::from_str(line).ok()?;
    if object.contains_key("target") {
        return from_json(object);
    }
    // Docker and journald keep the whole line in one field.
    let wrapped = object.get("log").filter(|_| object.contains_key("stream")).or(object.get("MESSAGE"));
    fields(wrapped.filter(|_| may_be_wrapped)?.as_str()?, false)
}

fn from_json(mut object: Map<String, Value>) -> Option<Fields> {
    if object.get("target")? != USAGE_TARGET {
        return None;
    }
    if let Some(Value::Object(nested)) = object.remove("fields") {
        object = nested;
    }
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Some(object.into_iter().map(|(name, value)| (name, text(value))).collect())
}

fn from_text(line: &str) -> Option<Fields> {
    let line = line.strip_prefix("ERROR ")?;
    let line =
        line.split_once(' ').filter(|(word, _)| word.starts_with("ThreadId(")).map_or(line, |(_, rest)| rest);
    let line = line.strip_prefix(USAGE_TARGET)?.strip_prefix(": ")?;
    let mut fields = Fields::new();
    let mut rest = line;
    while let Some((before, after)) = rest.split_once('=') {
        let name = before.rsplit(' ').next().unwrap_or_default();
        // No value has a quotation mark inside it.
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or_default(),
            None => after.split_once(' ').unwrap_or((after, "")),
        };
        fields.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    Some(fields)
}

/// Takes off what Compose, journald, Docker and Kubernetes put before a line, and the line's own time.
fn without_prefixes(line: &str) -> &str {
    let is_name =
        |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.[]:".contains(&byte));
    let is_time = |word: &str| word.parse::<jiff::Timestamp>().is_ok();
    let words = Vec::from_iter(line.split_ascii_whitespace().take(5));
    let count = match words[..] {
        [service, "|", ..] if is_name(service) => 2,
        [pod, ..] if pod.starts_with("[pod/") => 1,
        [time, "stdout" | "stderr", "F", ..] if is_time(time) => 3,
        [time, host, program, ..]
            if is_time(time) && is_name(host) && program.ends_with("]:") && !is_level(host) =>
        {
            3
        }
        [month, _, clock, _, program] if month.len() == 3 && is_clock(clock) && program.ends_with("]:") => 5,
        _ => 0,
    };
    let mut rest = line;
    for _ in 0..count {
        rest = after_word(rest);
    }
    // `docker logs --timestamps` adds a second time.
    for _ in 0..2 {
        if rest.split(' ').next().is_some_and(is_time) {
            rest = after_word(rest);
        }
    }
    rest
}

fn is_level(word: &str) -> bool {
    word.parse::<tracing::Level>().is_ok()
}

fn is_clock(word: &str) -> bool {
    word.parse::<jiff::civil::Time>().is_ok()
}

fn after_word(text: &str) -> &str {
    text.split_once(' ').map_or("", |(_, rest)| rest.trim_start())
}

fn parse(fields: &Fields) -> Result<UsageLine, String> {
    let text = |name: &str| fields.get(name).ok_or_else(|| format!("its field `{name}` is missing"));
    let time = |name: &str| humantime::parse_rfc3339(text(name)?).map_err(|error| invalid(name, error));
    let name = percent_decode_str(text("limit")?).decode_utf8_lossy();
    Ok(UsageLine {
        id: text("id")?.clone(),
        limit: Limit::new(name, value("quota", text("quota")?)?),
        key: Key::from_stored(text("key")?).map_err(|error| invalid("key", error))?,
        units: value("units", text("units")?)?,
        time: time("time")?,
        is_in_doubt: value("in_doubt", text("in_doubt")?)?,
        logged_at: time("logged_at")?,
    })
}

fn value<T: FromStr<Err: std::fmt::Display>>(name: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|error| invalid(name, error))
}

fn invalid(name: &str, error: impl std::fmt::Display) -> String {
    format!("its field `{name}` cannot be read: {error}")
}
