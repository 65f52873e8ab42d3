use std::time::Duration;

use tower_weir::BoxError;

use super::target::{Target, heading};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter, time: Duration) -> Result<String, BoxError> {
    let (target, mut report) = (Target::shared(counter).await?, String::new());
    for (limit, key) in &target.counters {
        target.limiter.block(limit, key, time).await?;
        let usage = target.limiter.peek(limit, key).await?;
        let seconds = usage.blocked_for().unwrap_or_default().as_secs_f64().ceil();
        report += &format!(
            "{}: blocked for {}\n",
            heading(&usage),
            humantime::format_duration(Duration::from_secs_f64(seconds))
        );
    }
    Ok(report)
}
