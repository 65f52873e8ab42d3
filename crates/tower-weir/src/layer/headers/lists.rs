//! The headers that list every limit. Each list stays on one line, as many clients read only the first.

use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{FieldType, Item, List, ListEntry, Parser};

use super::{
    report::{Report, Usages},
    values::{POLICY, RATELIMIT, push_name, push_number, seconds, wait},
};
use crate::{limiter::Usage, model::Algorithm, rules::HeaderStyle};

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
    let (mut their_states, mut their_policies) = (read(headers, &RATELIMIT), read(headers, &POLICY));
    their_states.retain(|item| name_of(item).is_some() && remaining_of(item).is_some());
    their_policies.retain(|item| name_of(item).is_some() && item.params.contains_key("q"));

    let (mut states, mut policies) = (String::new(), String::new());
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
    let (quota, wait) = (usage.limit().quota(), seconds(wait(usage)));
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
