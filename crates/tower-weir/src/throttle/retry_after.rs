//! The ways in which another service asks for a pause.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

/// Anthropic answers with this status when it is overloaded.
const OVERLOADED: u16 = 529;

/// The names of a budget's headers, in which `{}` stands for `limit`, `remaining` or `reset`.
struct Budget {
    pattern: &'static str,
    /// This is set if the budget refills evenly and its reset is the time until it is full. It is the units to wait for.
    units_needed: Option<u32>,
}

/// The budgets of GitHub, of the IETF's early drafts, of OpenAI and of Anthropic, which rounds tokens to a thousand.
const BUDGETS: [Budget; 8] = [
    Budget { pattern: "x-ratelimit-{}", units_needed: None },
    Budget { pattern: "ratelimit-{}", units_needed: None },
    Budget { pattern: "x-ratelimit-{}-requests", units_needed: Some(1) },
    Budget { pattern: "x-ratelimit-{}-tokens", units_needed: Some(1000) },
    Budget { pattern: "anthropic-ratelimit-requests-{}", units_needed: Some(1) },
    Budget { pattern: "anthropic-ratelimit-tokens-{}", units_needed: Some(1000) },
    Budget { pattern: "anthropic-ratelimit-input-tokens-{}", units_needed: Some(1000) },
    Budget { pattern: "anthropic-ratelimit-output-tokens-{}", units_needed: Some(1000) },
];

impl Budget {
    /// How long to wait, if nothing is left.
    fn wait(&self, headers: &HeaderMap) -> Option<Duration> {
        let name = |word: &str| self.pattern.replace("{}", word);
        text(headers, &name("remaining")).filter(|remaining| *remaining == "0")?;
        let until_full = reset(headers, &name("reset"))?;
        let limit = text(headers, &name("limit")).and_then(|limit| limit.parse::<u32>().ok());
        match limit.zip(self.units_needed).filter(|(limit, needed)| limit > needed) {
            Some((limit, needed)) => Some((until_full / limit).saturating_mul(needed)),
            None => Some(until_full),
        }
    }
}

/// The wait that a response's headers ask for. `None` if they ask for none, or it is unreadable or not in the future.
/// It can be any length, so cap it before you [block](crate::Limiter::block) for it.
///
/// The first of these wins: `retry-after-ms`; `x-amz-retry-after`; `Retry-After`, in seconds or as a date;
/// `grpc-retry-pushback-ms` with RESOURCE_EXHAUSTED or UNAVAILABLE; and the reset of a budget that has 0 remaining. Budgets are
/// read from `RateLimit`, and from the headers that start with `x-ratelimit-`, `ratelimit-` or `anthropic-ratelimit-`.
///
/// OpenAI and Anthropic give the time until a budget is full again. The wait is then only that for one request, or for a
/// thousand tokens.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    asked(headers).or_else(|| whatever_the_status(headers))
}

/// The same, but `Retry-After` counts only with a refusal. With a redirect or a 202 it means something else.
pub(super) fn pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    match status.as_u16() {
        403 | 429 | 503 | OVERLOADED => retry_after(headers),
        // AWS also throttles with 400.
        400.. => asked_by_aws(headers).or_else(|| whatever_the_status(headers)),
        _ => whatever_the_status(headers),
    }
}

fn asked_by_aws(headers: &HeaderMap) -> Option<Duration> {
    milliseconds(headers, "x-amz-retry-after").filter(|wait| !wait.is_zero())
}

fn asked(headers: &HeaderMap) -> Option<Duration> {
    let in_seconds_or_until = || {
        let value = text(headers, "retry-after")?;
        seconds(value).or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(now(headers)).ok())
    };
    milliseconds(headers, "retry-after-ms")
        .or_else(|| asked_by_aws(headers))
        .or_else(in_seconds_or_until)
        .filter(|wait| !wait.is_zero())
}

fn whatever_the_status(headers: &HeaderMap) -> Option<Duration> {
    let is_refused = matches!(text(headers, "grpc-status"), Some("8" | "14"));
    // A negative pushback says not to retry this call, and nothing of the others.
    let pushback = milliseconds(headers, "grpc-retry-pushback-ms").filter(|_| is_refused);
    let budgets = BUDGETS.iter().filter_map(|budget| budget.wait(headers));
    let lines = headers.get_all("ratelimit").iter().filter_map(|line| structured_wait(line.as_bytes()));
    pushback.or_else(|| budgets.chain(lines).max()).filter(|wait| !wait.is_zero())
}

/// Reads a `RateLimit` header. The IETF's drafts have written it as `remaining=0, reset=55`, as `"api";r=0;t=55` and as
/// `"api";a=0;w=55`.
fn structured_wait(line: &[u8]) -> Option<Duration> {
    let number = |item: Option<&BareItem>| u64::try_from(item?.as_integer()?).ok();
    let wait =
        |left: Option<u64>, time: Option<u64>| time.filter(|_| left == Some(0)).map(Duration::from_secs);
    if let Ok(policies) = Parser::new(line).parse::<List>() {
        let of_policy = |policy: &ListEntry| {
            let ListEntry::Item(policy) = policy else { return None };
            let either = |one: &str, other: &str| number(policy.params.get(one).or(policy.params.get(other)));
            wait(either("r", "a"), either("t", "w"))
        };
        return policies.iter().filter_map(of_policy).max();
    }
    let fields = Parser::new(line).parse::<Dictionary>().ok()?;
    let field = |name: &str| match fields.get(name)? {
        ListEntry::Item(item) => number(Some(&item.bare_item)),
        ListEntry::InnerList(_) => None,
    };
    wait(field("remaining"), field("reset"))
}

/// A reset is a wait such as `30` or `6m0s`, a date as in RFC 3339, or a time since the epoch in seconds or milliseconds.
fn reset(headers: &HeaderMap, name: &str) -> Option<Duration> {
    let value = text(headers, name)?;
    if let Ok(time) = humantime::parse_rfc3339(value) {
        return time.duration_since(now(headers)).ok();
    }
    // The parser panics on a sum of exactly 2^64 seconds, which takes a longer text than this.
    let with_units = || humantime::parse_duration(Some(value).filter(|value| value.len() <= 20)?).ok();
    let Some(number) = seconds(value) else { return with_units() };
    let since_epoch = match number.as_secs() {
        ..1_000_000_000 => return Some(number),
        1_000_000_000..1_000_000_000_000 => number,
        _ => number / 1000,
    };
    since_epoch.checked_sub(now(headers).duration_since(SystemTime::UNIX_EPOCH).ok()?)
}

/// The other side's own date keeps the difference between the two clocks out of it.
fn now(headers: &HeaderMap) -> SystemTime {
    text(headers, "date")
        .and_then(|date| httpdate::parse_http_date(date).ok())
        .unwrap_or_else(SystemTime::now)
}

fn milliseconds(headers: &HeaderMap, name: &str) -> Option<Duration> {
    Some(seconds(text(headers, name)?)? / 1000)
}

/// The standard has only whole seconds, and some APIs send a fraction.
fn seconds(text: &str) -> Option<Duration> {
    let is_number = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Some(Duration::try_from_secs_f64(text.parse().ok().filter(|_| is_number)?).unwrap_or(Duration::MAX))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}
