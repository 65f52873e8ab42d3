use tower_weir::{BoxError, internal};

use super::target::{Target, heading, in_words, is_idle, out_of_reach};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter) -> Result<String, BoxError> {
    let (target, mut report) = (Target::find(counter).await?, String::new());
    for (limit, key) in &target.counters {
        let usage = target.limiter.peek(limit, key).await?;
        if internal::is_per_instance(limit) && usage.blocked_for().is_none() {
            return Err(out_of_reach(limit));
        }
        let quota = usage.limit().quota();
        let left = format!("{} of {} remaining", usage.remaining(), quota.burst());
        let standing = match usage.blocked_for() {
            Some(block) if quota.is_unlimited() => format!("not counted, blocked for {}", in_words(block)),
            Some(block) => format!("{left}, blocked for {}", in_words(block)),
            None if quota.is_unlimited() => "not counted".to_owned(),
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
