//! The quota headers.
//!
//! They merge with those that an inner layer or an upstream has set. Lists name each limit once. Single
//! values describe the limit that denied, or else the one that is closest to its end.

use std::{
    cmp::Reverse,
    fmt::Write,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER},
};
use sfv::{FieldType, Item, List, ListEntry, Parser};

use crate::{
    limiter::{Denied, Usage},
    model::{Algorithm, Clock, Quota},
    rules::{HeaderStyle, Styles},
};

pub(super) fn write<'a>(report: &Report<'a, impl Usages<'a>>, headers: &mut HeaderMap, styles: Styles) {
    // An unlimited overage admits everything, so like an unlimited quota it has nothing to tell.
    let limits = |usage: &&Usage| usage.limit().quota().overage() < u64::MAX || usage.is_violated();
    let report =
        &Report { usages: report.usages.clone().filter(limits), denied: report.denied, clock: report.clock };
    match styles.draft {
        Some(HeaderStyle::Draft6) => write_draft_6(report, headers),
        Some(draft) => write_named(report, headers, draft),
        None => {}
    }
    if styles.x_ratelimit {
        write_single(report, headers, X_RATELIMIT, |usage| {
            seconds(usage.time_after(wait(usage), report.clock))
        });
    }
}

fn write_draft_6<'a>(report: &Report<'a, impl Usages<'a>>, headers: &mut HeaderMap) {
    let [limit, remaining, reset, policy] = DRAFT_6;
    // Usually there is one limit and nothing to merge with, which spares looking each name up twice.
    if let Some(usage) = report.only()
        && !usage.limit().quota().is_concurrent()
        && !headers.keys().any(|name| name.as_str().starts_with("ratelimit"))
    {
        let [its_limit, its_policy] = limit_and_policy(usage.limit().quota());
        headers.insert(limit, its_limit);
        headers.insert(remaining, number(usage.available()));
        headers.insert(reset, number(seconds(wait(usage))));
        headers.insert(policy, its_policy);
        return;
    }
    let is_ours = write_single(report, headers, [limit, remaining, reset], |usage| seconds(wait(usage)));
    write_quotas(report, headers, is_ours);
}

/// All the headers of the usual denial, which is by one rate, in draft 6 and with the default body. Every request of a
/// flood gets these, and filling in a copy of a finished map spares hashing their names.
pub(super) fn of_usual_denial(denied: &Denied, clock: &Clock) -> Option<HeaderMap> {
    static TEMPLATE: LazyLock<HeaderMap> = LazyLock::new(|| {
        let names = [CONTENT_TYPE, RETRY_AFTER].into_iter().chain(DRAFT_6).chain([CONTENT_LENGTH]);
        names.map(|name| (name, PROBLEM_JSON)).collect()
    });
    let report = Report { usages: denied.usages(), denied: Some(denied), clock };
    let usage = report.only().filter(|usage| !usage.limit().quota().is_concurrent())?;
    let wait = seconds(wait(usage));
    let [limit, policy] = limit_and_policy(usage.limit().quota());
    let values = [PROBLEM_JSON, number(wait.max(1)), limit, number(usage.available()), number(wait), policy];
    let mut headers = TEMPLATE.clone();
    // A map from which nothing was removed keeps its order. A test compares the result with the general code's.
    for (place, value) in headers.values_mut().zip(values) {
        *place = value;
    }
    // A cloned map has no spare capacity. Removing this placeholder leaves room for the length that the server adds.
    headers.remove(CONTENT_LENGTH);
    Some(headers)
}

pub(super) fn retry_after(headers: &mut HeaderMap, denied: &Denied) {
    if let Some(wait) = denied.retry_after() {
        headers.entry(RETRY_AFTER).or_insert_with(|| number(seconds(wait).max(1)));
    }
}

pub(super) trait Usages<'a>: Iterator<Item = &'a Usage> + Clone {}
impl<'a, T: Iterator<Item = &'a Usage> + Clone> Usages<'a> for T {}

pub(super) struct Report<'a, U> {
    pub(super) usages: U,
    /// The denial that the response stands for, from this layer or from within it.
    pub(super) denied: Option<&'a Denied>,
    pub(super) clock: &'a Clock,
}

impl<'a, U: Usages<'a>> Report<'a, U> {
    /// If so, no header may say what is left or when to come back, as clients would retry on that.
    pub(super) fn can_never_fit(&self) -> bool {
        self.denied.is_some_and(|denied| denied.retry_after().is_none())
    }

    /// The one usage that there is to describe, if there is just one.
    pub(super) fn only(&self) -> Option<&'a Usage> {
        let mut usages = self.usages.clone();
        let only = usages.next().filter(|_| usages.next().is_none())?;
        let explains = |denied: &Denied| denied.longest().is_some_and(|longest| std::ptr::eq(longest, only));
        self.denied.is_none_or(|denied| explains(denied) && only.retry_after().is_some()).then_some(only)
    }

    /// The usages, with only the closest to its end of those that are `alike`.
    pub(super) fn distinct(&self, alike: fn(&Usage, &Usage) -> bool) -> impl Iterator<Item = &'a Usage> {
        let all = self.usages.clone().enumerate();
        let others = all.clone();
        let is_closest = move |&(index, usage): &(usize, &Usage)| {
            let mut others =
                others.clone().filter(|&(other_index, other)| other_index != index && alike(usage, other));
            others.all(|(other_index, other)| (closeness(usage), index) < (closeness(other), other_index))
        };
        all.filter(is_closest).map(|(_, usage)| usage)
    }
}

/// The least is the limit that is closest to its end: one that denied, then by what is left, then by
/// which takes longest to come back.
pub(super) fn closeness(usage: &Usage) -> (Reverse<Duration>, u64, Reverse<Duration>) {
    (Reverse(usage.retry_after().unwrap_or(Duration::MAX)), usage.available(), Reverse(usage.reset()))
}

/// Draft 6's policy, in which no quota may stand twice. Of two equal ones, ours stays if `ours_is_closest`.
pub(super) fn write_quotas<'a>(
    report: &Report<'a, impl Usages<'a>>,
    headers: &mut HeaderMap,
    ours_is_closest: bool,
) {
    let quota_of = |item: &Item| u64::try_from(item.bare_item.as_integer()?).ok();
    let mut theirs = read(headers, &POLICY);
    theirs.retain(|item| quota_of(item).is_some());

    let mut list = String::new();
    // Each item must have a window, so slots are left out.
    fn item(usage: &Usage) -> Option<u64> {
        Some(usage.limit().quota()).filter(|quota| !quota.is_concurrent()).map(|quota| quota.limit())
    }
    for usage in report.distinct(|one, other| item(one) == item(other)).filter(|usage| item(usage).is_some())
    {
        let quota = usage.limit().quota();
        let is_same = |item: &Item| quota_of(item) == Some(quota.limit());
        if !ours_is_closest && theirs.iter().any(is_same) {
            continue;
        }
        theirs.retain(|item| !is_same(item));
        start_item(&mut list);
        push_number(&mut list, "", quota.limit());
        push_number(&mut list, ";w=", seconds(quota.period()));
    }
    finish(headers, POLICY, list, &theirs);
}

/// The two lists of drafts 8 and 12, in which no name may stand twice in any letter case.
pub(super) fn write_named<'a>(
    report: &Report<'a, impl Usages<'a>>,
    headers: &mut HeaderMap,
    draft: HeaderStyle,
) {
    let left = if draft == HeaderStyle::Draft12 { "a" } else { "r" };
    let remaining_of = |item: &Item| u64::try_from(item.params.get(left)?.as_integer()?).ok();
    // An item of another draft would make the whole field unreadable in ours.
    let mut their_states = read(headers, &RATELIMIT);
    let mut their_policies = read(headers, &POLICY);
    their_states.retain(|item| name_of(item).is_some() && remaining_of(item).is_some());
    their_policies.retain(|item| name_of(item).is_some() && item.params.contains_key("q"));

    let mut states = String::new();
    let mut policies = String::new();
    for usage in report.distinct(|one, other| one.limit().name().eq_ignore_ascii_case(other.limit().name())) {
        let name = usage.limit().name();
        let is_same = |item: &Item| name_of(item).is_some_and(|theirs| theirs.eq_ignore_ascii_case(name));
        let denied_within =
            report.denied.is_some_and(|denied| denied.violated().any(|usage| usage.limit().name() == name));
        let is_closer = |item: &Item| denied_within || remaining_of(item) <= Some(usage.available());
        if !usage.is_violated() && their_states.iter().any(|item| is_same(item) && is_closer(item)) {
            continue;
        }
        their_states.retain(|item| !is_same(item));
        their_policies.retain(|item| !is_same(item));
        push_state(&mut states, usage, draft);
        push_policy(&mut policies, usage);
    }
    if report.can_never_fit() {
        headers.remove(RATELIMIT);
    } else {
        finish(headers, RATELIMIT, states, &their_states);
    }
    finish(headers, POLICY, policies, &their_policies);
}

fn push_state(list: &mut String, usage: &Usage, draft: HeaderStyle) {
    start_item(list);
    push_name(list, usage);
    let has_window = !usage.limit().quota().is_concurrent();
    if draft == HeaderStyle::Draft12 {
        push_number(list, ";a=", usage.available());
        if has_window {
            push_number(list, ";w=", effective_window(usage));
        }
        if usage.cost() != 1 {
            push_number(list, ";c=", usage.cost());
        }
    } else {
        push_number(list, ";r=", usage.available());
        if has_window {
            push_number(list, ";t=", seconds(wait(usage)));
        }
    }
}

/// Draft 12's `w` is the time over which what is available may be spent. So it is never so short that a
/// client would be invited to go faster than the rate. A fixed window does end when it says.
fn effective_window(usage: &Usage) -> u64 {
    let quota = usage.limit().quota();
    let wait = seconds(wait(usage));
    if usage.is_violated() || quota.algorithm() == Algorithm::FixedWindow {
        return wait;
    }
    let at_the_rate = (u128::from(usage.available()) * quota.period().as_millis())
        .div_ceil(u128::from(quota.limit().max(1)) * 1000);
    wait.max(at_the_rate as u64)
}

fn push_policy(list: &mut String, usage: &Usage) {
    let quota = usage.limit().quota();
    start_item(list);
    push_name(list, usage);
    push_number(list, ";q=", quota.limit());
    if quota.is_concurrent() {
        list.push_str(r#";qu="concurrent-requests""#);
    } else {
        push_number(list, ";w=", seconds(quota.period()));
    }
}

/// The items that the response already has. A line that is no structured list has none.
fn read(headers: &HeaderMap, name: &HeaderName) -> Vec<Item> {
    let mut items = Vec::new();
    for line in headers.get_all(name) {
        for entry in Parser::new(line.as_bytes()).parse::<List>().unwrap_or_default() {
            if let ListEntry::Item(item) = entry {
                items.push(item);
            }
        }
    }
    items
}

fn name_of(item: &Item) -> Option<&str> {
    item.bare_item.as_string().map(|name| name.as_str())
}

fn start_item(list: &mut String) {
    if !list.is_empty() {
        list.push_str(", ");
    }
}

/// Sets the header to our items and then theirs. If we have none, it stays as it came.
fn finish(headers: &mut HeaderMap, name: HeaderName, mut list: String, theirs: &[Item]) {
    if list.is_empty() {
        return;
    }
    for item in theirs {
        start_item(&mut list);
        list.push_str(&item.serialize());
    }
    if let Ok(value) = HeaderValue::try_from(list) {
        headers.insert(name, value);
    }
}

/// Writes the limit, what remains and the reset under these `names`, unless the response already describes
/// a limit with less left. Says whether it wrote them.
fn write_single<'a>(
    report: &Report<'a, impl Usages<'a>>,
    headers: &mut HeaderMap,
    names: [HeaderName; 3],
    reset: impl Fn(&Usage) -> u64,
) -> bool {
    if report.can_never_fit() {
        for name in names {
            headers.remove(name);
        }
        return false;
    }
    let usage = report.denied.and_then(Denied::longest).or_else(|| {
        // Slots that have room say nothing of when to slow down, so any rate comes first.
        let is_slots = |usage: &Usage| usage.limit().quota().is_concurrent();
        let closest = report.usages.clone().min_by_key(|usage| (is_slots(usage), closeness(usage)))?;
        let known = headers.get(&names[1]).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        known.is_none_or(|known| !is_slots(closest) && closest.available() < known).then_some(closest)
    });
    let Some(usage) = usage else { return false };
    let [limit_name, remaining_name, reset_name] = names;
    let quota = usage.limit().quota();
    headers.insert(limit_name, number(quota.limit()));
    headers.insert(remaining_name, number(usage.available()));
    // Slots have no window, and so no time at which they come back.
    if quota.is_concurrent() {
        headers.remove(reset_name);
    } else {
        headers.insert(reset_name, number(reset(usage)));
    }
    true
}

pub(super) const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
pub(super) const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(super) const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(super) const DRAFT_6: [HeaderName; 4] = [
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

/// Most values are small. Those are made once, as static text, so a clone needs no allocation and no reference count.
pub(super) fn number(value: u64) -> HeaderValue {
    static TEXT: LazyLock<String> = LazyLock::new(|| (0..10_000).map(|n| format!("{n} ")).collect());
    static SMALL: LazyLock<Vec<HeaderValue>> =
        LazyLock::new(|| TEXT.split_whitespace().map(HeaderValue::from_static).collect());
    match usize::try_from(value).ok().and_then(|index| SMALL.get(index)) {
        Some(small) => small.clone(),
        None => HeaderValue::from_str(itoa::Buffer::new().format(value)).unwrap_or_else(|_| value.into()),
    }
}

/// Draft 6's limit and policy for one quota.
pub(super) fn limit_and_policy(quota: Quota) -> [HeaderValue; 2] {
    type Known = ((u64, u64), [HeaderValue; 2]);
    /// Most requests have one of a few quotas. The first quota that comes to a place here gets static text for good.
    static KNOWN: [OnceLock<Known>; 251] = [const { OnceLock::new() }; 251];
    let limit = quota.limit();
    let window = quota.period_ms().div_ceil(1000);
    let texts = || [limit.to_string(), format!("{limit};w={window}")];
    let place = &KNOWN[(limit.wrapping_mul(31).wrapping_add(window) % 251) as usize];
    let (numbers, values) =
        place.get_or_init(|| ((limit, window), texts().map(|text| HeaderValue::from_static(text.leak()))));
    if *numbers == (limit, window) {
        return values.clone();
    }
    texts().map(|text| HeaderValue::try_from(text).unwrap_or_else(|_| number(limit)))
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
