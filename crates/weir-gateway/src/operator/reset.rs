use tower_weir::{BoxError, internal};

use super::target::{Change, DENIALS_END, OVERRIDES_ARRIVE, Target, is_idle, out_of_reach};

pub(crate) async fn apply(target: &Target<'_>) -> Result<Change, BoxError> {
    let mut report = String::new();
    let was_blocked = target.counters.iter().any(|(limit, key)| target.named_block(limit, key).is_some());
    for (limit, key) in &target.counters {
        // A key that cannot be read is still reset, as that is the way to clear one.
        let was_idle = target.limiter.peek(limit, key).await.is_ok_and(|usage| is_idle(&usage));
        let result = match internal::is_per_instance(limit) {
            true if !was_blocked => return Err(out_of_reach(limit)),
            true => "unblocked; its usage is in each gateway's memory, and stays",
            false if was_idle => "reset, but nothing was stored for this key",
            false if internal::is_pool(limit) => {
                "the pool is reset; what each tenant has of it runs out by itself"
            }
            false => "reset",
        };
        target.limiter.reset(limit, key).await?;
        report += &format!("{} ({}) {key}: {result}\n", limit.name().escape_debug(), limit.quota());
    }
    if let Some(error) = &target.unread {
        return Err(format!(
            "the usual counter is reset, but a block or an override of the key would stay: {error}"
        )
        .into());
    }
    Ok(Change {
        report,
        notes: Vec::new(),
        in_force_after: if was_blocked { OVERRIDES_ARRIVE } else { DENIALS_END },
    })
}
