//! The quota headers.
//!
//! They merge with those that an inner layer or an upstream has set. Lists name each limit once. Single
//! values describe the limit that denied, or else the one that is closest to its end.

mod lists;
mod report;
mod single;
mod values;

use http::{HeaderMap, header::RETRY_AFTER};

use self::values::{X_RATELIMIT, seconds};
pub(super) use self::{
    report::{Report, Usages},
    values::DRAFT_6,
};
use crate::{
    limiter::Denied,
    rules::{HeaderStyle, Styles},
};

pub(super) fn write<'a>(report: &Report<'a, impl Usages<'a>>, headers: &mut HeaderMap, styles: Styles) {
    match styles.draft {
        Some(HeaderStyle::Draft6) => {
            let [limit, remaining, reset, _] = DRAFT_6;
            let is_ours = single::write(report, headers, [limit, remaining, reset], |usage| {
                seconds(values::wait(usage))
            });
            lists::write_quotas(report, headers, is_ours);
        }
        Some(draft) => lists::write_named(report, headers, draft),
        None => {}
    }
    if styles.x_ratelimit {
        single::write(report, headers, X_RATELIMIT, |usage| {
            seconds(usage.time_after(values::wait(usage), report.clock))
        });
    }
}

pub(super) fn retry_after(headers: &mut HeaderMap, denied: &Denied) {
    if let Some(wait) = denied.retry_after() {
        headers.entry(RETRY_AFTER).or_insert_with(|| seconds(wait).max(1).into());
    }
}
