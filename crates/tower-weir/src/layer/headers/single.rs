//! The styles that describe one limit, in three headers.

use http::{HeaderMap, HeaderName};

use super::{
    report::{Report, Usages, closeness},
    values::number,
};
use crate::limiter::{Denied, Usage};

/// Writes the limit, what remains and the reset under these `names`, unless the response already describes
/// a limit with less left. Says whether it wrote them.
pub(super) fn write<'a>(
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
    let ([limit_name, remaining_name, reset_name], quota) = (names, usage.limit().quota());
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
