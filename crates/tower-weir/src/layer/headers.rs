//! The quota headers.
//!
//! They merge with those that an inner layer or an upstream has set: lists grow, and single values
//! describe the limit that denied, or else the one with the least remaining.

use std::{fmt::Write, sync::LazyLock, time::Duration};

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{Entry, RETRY_AFTER},
};

use crate::{
    limiter::{Denied, Usage},
    rules::{HeaderStyle, Styles},
};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(super) const DRAFT_6: [HeaderName; 4] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
    POLICY,
];
const X_RATELIMIT: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

pub(super) trait Usages<'a>: Iterator<Item = &'a Usage> + Clone {}
impl<'a, T: Iterator<Item = &'a Usage> + Clone> Usages<'a> for T {}

pub(super) struct Report<'a, U> {
    /// This layer's limits.
    pub(super) usages: U,
    /// The denial that the response stands for, from this layer or from within it.
    pub(super) denied: Option<&'a Denied>,
}

impl<'a, U: Usages<'a>> Report<'a, U> {
    pub(super) fn write(&self, headers: &mut HeaderMap, styles: Styles, now_ms: impl Fn() -> u64) {
        match styles.draft {
            Some(HeaderStyle::Draft6) => {
                let [limit, remaining, reset, _] = DRAFT_6;
                self.single(headers, [limit, remaining, reset], seconds);
                self.list(headers, POLICY, |item, usage| {
                    let quota = usage.limit().quota();
                    numbers(item, &[("", quota.limit()), (";w=", seconds(quota.period()))]);
                });
            }
            Some(draft) => {
                let [left, wait] =
                    if draft == HeaderStyle::Draft12 { [";a=", ";w="] } else { [";r=", ";t="] };
                self.list(headers, RATELIMIT, |item, usage| {
                    name(item, usage);
                    numbers(item, &[(left, usage.remaining()), (wait, seconds(reset(usage)))]);
                    if draft == HeaderStyle::Draft12 && usage.cost() != 1 {
                        numbers(item, &[(";c=", usage.cost())]);
                    }
                });
                self.list(headers, POLICY, |item, usage| {
                    let quota = usage.limit().quota();
                    name(item, usage);
                    numbers(item, &[(";q=", quota.limit()), (";w=", seconds(quota.period()))]);
                });
            }
            None => {}
        }
        if styles.x_ratelimit {
            self.single(headers, X_RATELIMIT, |reset| seconds(Duration::from_millis(now_ms()) + reset));
        }
    }

    fn single(&self, headers: &mut HeaderMap, names: [HeaderName; 3], show_reset: impl Fn(Duration) -> u64) {
        let usage = self.denied.and_then(Denied::longest).or_else(|| {
            let least = self
                .usages
                .clone()
                .min_by_key(|usage| (usage.remaining(), std::cmp::Reverse(usage.reset())))?;
            let known = headers.get(&names[1]).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
            known.is_none_or(|known| least.remaining() < known).then_some(least)
        });
        let Some(usage) = usage else { return };
        let values = [usage.limit().quota().limit(), usage.remaining(), show_reset(reset(usage))];
        for (name, value) in names.into_iter().zip(values) {
            headers.insert(name, number(value));
        }
    }

    /// Keeps a list on one line, as many clients read only the first.
    fn list(&self, headers: &mut HeaderMap, name: HeaderName, write_item: impl Fn(&mut String, &Usage)) {
        let mut list = String::with_capacity(32);
        for usage in self.usages.clone() {
            list.push_str(if list.is_empty() { "" } else { ", " });
            write_item(&mut list, usage);
        }
        if list.is_empty() {
            return;
        }
        let entry = headers.entry(name);
        if let Entry::Occupied(known) = &entry {
            list.extend(known.iter().filter_map(|line| line.to_str().ok()).flat_map(|line| [", ", line]));
        }
        match (entry, HeaderValue::try_from(list)) {
            (Entry::Occupied(mut entry), Ok(value)) => drop(entry.insert(value)),
            (Entry::Vacant(entry), Ok(value)) => drop(entry.insert(value)),
            (_, Err(_)) => {}
        }
    }
}

pub(super) fn retry_after(headers: &mut HeaderMap, denied: &Denied) {
    if let Some(wait) = denied.retry_after() {
        headers.entry(RETRY_AFTER).or_insert_with(|| seconds(wait).max(1).into());
    }
}

/// For a limit that denied, a client must hear one wait, not two.
fn reset(usage: &Usage) -> Duration {
    usage.retry_after().filter(|_| usage.is_violated()).unwrap_or(usage.reset())
}

fn seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// Most values are small, and those need no allocation.
fn number(value: u64) -> HeaderValue {
    static SMALL: LazyLock<String> = LazyLock::new(|| (0..10_000).map(|n| format!("{n:04}")).collect());
    if value >= 10_000 {
        return value.into();
    }
    let (end, digits) = (4 * (value as usize + 1), value.max(1).ilog10() as usize + 1);
    HeaderValue::from_static(&SMALL[end - digits..end])
}

fn numbers(item: &mut String, numbers: &[(&str, u64)]) {
    for (label, number) in numbers {
        item.extend([label, itoa::Buffer::new().format(*number)]);
    }
}

/// The limit's name as a structured-field string, which can hold only printable ASCII.
fn name(item: &mut String, usage: &Usage) {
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
