use std::time::Duration;

use tower_weir::{BoxError, ChangeError, internal};

use super::{
    note::note,
    target::{OVERRIDES_ARRIVE, Target, heading, in_words},
};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter, time: Duration) -> Result<String, BoxError> {
    let (target, mut report) = (Target::find(counter).await?, String::new());
    target.check_is_seen(counter)?;
    for (limit, key) in &target.counters {
        if target.catalog.is_in_shadow(limit, key) {
            let name = limit.name();
            return Err(format!(
                "limit {name:?} is in shadow, so it denies nobody; block under one that is enforced"
            )
            .into());
        }
        // The block on the counter holds at once, and in instances that do not read the live overrides.
        let on_counter = match internal::is_per_instance(limit) {
            true => Err("the limit is counted in each gateway's memory".to_owned()),
            false => match target.limiter.block(limit, key, time).await {
                Err(ChangeError::Store(error)) => return Err(error.into()),
                result => result.map_err(|error| error.to_string()),
            },
        };
        match (internal::block_by_name(&target.limiter, limit.name(), key, time).await, on_counter) {
            (Ok(()), _) => {}
            (Err(error), Ok(())) => note(format_args!(
                "only the key's present counter is blocked, so another period, algorithm or zone would end the block: {error}"
            )),
            (Err(error), Err(reason)) => {
                return Err(format!("the block needs the live overrides, as {reason}. But {error}").into());
            }
        }
        let usage = target.limiter.peek(limit, key).await?;
        report += &format!(
            "{}: blocked for {}\n",
            heading(&usage),
            in_words(usage.blocked_for().unwrap_or_default())
        );
    }
    if target.counters.len() > 1 {
        note(
            "the limit is not keyed by address, so a request from there that has a key of its own still passes",
        );
    }
    tokio::time::sleep(OVERRIDES_ARRIVE).await;
    Ok(report)
}
