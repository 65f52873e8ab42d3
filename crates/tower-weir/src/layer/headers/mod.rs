//! The quota headers.
//!
//! They merge with those that an inner layer or an upstream has set. Lists name each limit once. Single
//! values describe the limit that denied, or else the one that is closest to its end.

mod lists;
mod report;
mod single;
mod values;

use http::{HeaderMap, header::RETRY_AFTER};

use self::values::{X_RATELIMIT, number, seconds};
pub(super) use self::{
    report::{Report, Usages},
    values::DRAFT_6,
};
use crate::{
    limiter::{Denied, Usage},
    rules::{HeaderStyle, Styles},
};

pub(super) fn write<'a>(report: &Report<'a, impl Usages<'a>>, headers: &mut HeaderMap, styles: Styles) {
    // An unlimited overage admits everything, so like an unlimited quota it has nothing to tell.
    let limits = |usage: &&Usage| usage.limit().quota().overage() < u64::MAX || usage.is_violated();
    let report =
        &Report { usages: report.usages.clone().filter(limits), denied: report.denied, clock: report.clock };
    match styles.draft {
        Some(HeaderStyle::Draft6) => write_draft_6(report, headers),
        Some(draft) => lists::write_named(report, headers, draft),
        None => {}
    }
    if styles.x_ratelimit {
        single::write(report, headers, X_RATELIMIT, |usage| {
            seconds(usage.time_after(values::wait(usage), report.clock))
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
        let [its_limit, its_policy] = values::limit_and_policy(usage.limit().quota());
        headers.insert(limit, its_limit);
        headers.insert(remaining, number(usage.available()));
        headers.insert(reset, number(seconds(values::wait(usage))));
        headers.insert(policy, its_policy);
        return;
    }
    let is_ours =
        single::write(report, headers, [limit, remaining, reset], |usage| seconds(values::wait(usage)));
    lists::write_quotas(report, headers, is_ours);
}

pub(super) fn retry_after(headers: &mut HeaderMap, denied: &Denied) {
    if let Some(wait) = denied.retry_after() {
        headers.entry(RETRY_AFTER).or_insert_with(|| number(seconds(wait).max(1)));
    }
}
