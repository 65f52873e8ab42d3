use tower_weir::{BoxError, internal};

use super::target::{DENIALS_END, OVERRIDES_ARRIVE, Target, heading, out_of_reach};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter) -> Result<String, BoxError> {
    let target = Target::find(counter).await?;
    let mut report = String::new();
    let was_by_name = target.counters.iter().any(|(limit, key)| target.named_block(limit, key).is_some());
    for (limit, key) in &target.counters {
        if internal::is_per_instance(limit) && !was_by_name {
            return Err(out_of_reach(limit));
        }
        let usage = target.limiter.peek(limit, key).await?;
        target.limiter.unblock(limit, key).await?;
        let result = if usage.blocked_for().is_some() { "unblocked" } else { "there is no block" };
        report += &format!("{}: {result}\n", heading(&usage));
    }
    if let Some(error) = target.unread {
        return Err(format!(
            "the usual counter is unblocked, but a block by `weir block` would stay: {error}"
        )
        .into());
    }
    tokio::time::sleep(if was_by_name { OVERRIDES_ARRIVE } else { DENIALS_END }).await;
    Ok(report)
}
