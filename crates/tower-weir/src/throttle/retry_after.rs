use std::time::{Duration, SystemTime};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};

/// The wait that a response's `Retry-After` asks for, in seconds or as a date. `None` if it is missing, unreadable,
/// or not in the future. It can be any length, so cap it before you [block](crate::Limiter::block) for it.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let wait = match text(RETRY_AFTER)? {
        // The standard has only whole seconds, and some APIs send a fraction.
        seconds if seconds.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
            Duration::try_from_secs_f64(seconds.parse().ok()?).unwrap_or(Duration::MAX)
        }
        // The other side's own date keeps the difference between the two clocks out of it.
        _ => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok()?,
    };
    (!wait.is_zero()).then_some(wait)
}
