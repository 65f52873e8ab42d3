use tower_weir::BoxError;

use super::target::{Target, is_idle};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter) -> Result<String, BoxError> {
    let (target, mut report) = (Target::shared(counter).await?, String::new());
    for (limit, key) in &target.counters {
        // A key that cannot be read is still reset, as that is the way to clear one.
        let was_idle = target.limiter.peek(limit, key).await.is_ok_and(|usage| is_idle(&usage));
        target.limiter.reset(limit, key).await?;
        let result = if was_idle { "reset, but nothing was stored for this key" } else { "reset" };
        report += &format!("{} ({}) {key}: {result}\n", limit.name().escape_debug(), limit.quota());
    }
    Ok(report)
}
