use tower_weir::BoxError;

use super::target::{Target, heading, is_idle};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter) -> Result<String, BoxError> {
    let (target, mut report) = (Target::shared(counter).await?, String::new());
    for (limit, key) in &target.counters {
        let usage = target.limiter.peek(limit, key).await?;
        let quota = usage.limit().quota();
        let left = format!("{} of {} remaining", usage.remaining(), quota.burst());
        let standing = match usage.blocked_for() {
            _ if quota.is_unlimited() => "not counted".to_owned(),
            Some(block) => format!("{left}, blocked for {block:?}"),
            None if is_idle(&usage) => format!("{left}; nothing is stored for this key"),
            None if usage.reset().is_zero() => left,
            None => format!("{left}, reset in {:?}", usage.reset()),
        };
        let debt = usage
            .used()
            .checked_sub(quota.burst())
            .filter(|debt| *debt > 0)
            .map(|debt| format!(", {debt} in debt"));
        let source = if quota == limit.quota() { "" } else { ", under a live override" };
        report += &format!("{}: {standing}{}{source}\n", heading(&usage), debt.unwrap_or_default());
    }
    Ok(report)
}
