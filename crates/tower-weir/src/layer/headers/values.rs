//! The names of the headers, and how their values are written.

use std::{cell::RefCell, fmt::Write, sync::LazyLock, time::Duration};

use http::{HeaderName, HeaderValue};

use crate::{limiter::Usage, model::Quota};

pub(super) const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(super) const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(in crate::layer) const DRAFT_6: [HeaderName; 4] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
    POLICY,
];
pub(super) const X_RATELIMIT: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// The reset to show. For a limit that denied it is the wait, so that a client hears one time and not two.
pub(super) fn wait(usage: &Usage) -> Duration {
    usage.retry_after().filter(|_| usage.is_violated()).unwrap_or(usage.reset())
}

pub(super) fn seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// Most values are small, and those are slices of one static text, which need no allocation.
pub(super) fn number(value: u64) -> HeaderValue {
    static SMALL: LazyLock<String> = LazyLock::new(|| (0..10_000).map(|n| format!("{n:04}")).collect());
    if value >= 10_000 {
        return HeaderValue::from_str(itoa::Buffer::new().format(value)).unwrap_or_else(|_| value.into());
    }
    let (end, digits) = (4 * (value as usize + 1), value.max(1).ilog10() as usize + 1);
    HeaderValue::from_static(&SMALL[end - digits..end])
}

/// Draft 6's limit and policy for one quota.
pub(super) fn limit_and_policy(quota: Quota) -> [HeaderValue; 2] {
    type Known = ((u64, u64), [HeaderValue; 2]);
    thread_local! {
        /// Most requests have one of a few quotas, and a clone costs far less than writing the text again.
        static LATEST: [RefCell<Option<Known>>; 7] = const { [const { RefCell::new(None) }; 7] };
    }
    let (limit, window) = (quota.limit(), quota.period_ms().div_ceil(1000));
    let write = || {
        [
            number(limit),
            HeaderValue::try_from(format!("{limit};w={window}")).unwrap_or_else(|_| number(limit)),
        ]
    };
    let recall = |latest: &[RefCell<Option<Known>>; 7]| {
        let mut known = latest[(limit.wrapping_add(window) % 7) as usize].borrow_mut();
        known.take_if(|(numbers, _)| *numbers != (limit, window));
        known.get_or_insert_with(|| ((limit, window), write())).1.clone()
    };
    LATEST.try_with(recall).unwrap_or_else(|_| write())
}

/// Appends a number and what stands before it, such as `;w=`.
pub(super) fn push_number(item: &mut String, label: &str, number: u64) {
    item.push_str(label);
    item.push_str(itoa::Buffer::new().format(number));
}

/// The limit's name as a structured-field string, which can hold only printable ASCII.
pub(super) fn push_name(item: &mut String, usage: &Usage) {
    item.push('"');
    for byte in usage.limit().name().bytes() {
        match byte {
            b'"' | b'\\' => item.extend(['\\', byte.into()]),
            b' '..=b'~' => item.push(byte.into()),
            _ => drop(write!(item, "%{byte:02X}")),
        }
    }
    item.push('"');
}
