//! The ways in which another service asks for a pause.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

/// The header that says what is left, and the one that says when there is more: GitHub's, OpenAI's and the IETF's.
const BUDGETS: [[&str; 2]; 4] = [
    ["x-ratelimit-remaining", "x-ratelimit-reset"],
    ["x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
    ["ratelimit-remaining", "ratelimit-reset"],
];

/// The wait that a response's headers ask for. `None` if they ask for none, or it is unreadable or not in the future.
/// It can be any length, so cap it before you [block](crate::Limiter::block) for it.
///
/// The first of these wins: `retry-after-ms`; `Retry-After`, in seconds or as a date; `grpc-retry-pushback-ms` with
/// RESOURCE_EXHAUSTED or UNAVAILABLE; and the reset of an `x-ratelimit-` or `ratelimit-` budget that has 0 remaining.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    asked(headers).or_else(|| whatever_the_status(headers))
}

/// The same, but `Retry-After` counts only with a refusal. With a redirect or a 202 it means something else.
pub(super) fn pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    match status {
        StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            retry_after(headers)
        }
        _ => whatever_the_status(headers),
    }
}

fn asked(headers: &HeaderMap) -> Option<Duration> {
    let in_seconds_or_until = || {
        let value = text(headers, "retry-after")?;
        seconds(value).or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(now(headers)).ok())
    };
    milliseconds(headers, "retry-after-ms").or_else(in_seconds_or_until).filter(|wait| !wait.is_zero())
}

fn whatever_the_status(headers: &HeaderMap) -> Option<Duration> {
    let is_refused = matches!(text(headers, "grpc-status"), Some("8" | "14"));
    // A negative pushback says not to retry this call, and nothing of the others.
    let pushback = milliseconds(headers, "grpc-retry-pushback-ms").filter(|_| is_refused);
    let spent = BUDGETS.into_iter().filter(|[remaining, _]| text(headers, remaining) == Some("0"));
    pushback
        .or_else(|| spent.filter_map(|[_, name]| reset(headers, name)).max())
        .filter(|wait| !wait.is_zero())
}

/// A reset is a wait such as `30` or `6m0s`, or a time since the epoch in seconds or milliseconds.
fn reset(headers: &HeaderMap, name: &str) -> Option<Duration> {
    let value = text(headers, name)?;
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
