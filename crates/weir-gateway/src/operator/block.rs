use std::{net::IpAddr, time::Duration};

use tower_weir::{BoxError, ChangeError, internal};

use super::target::{Change, OVERRIDES_ARRIVE, Target, heading, in_words};

pub(crate) async fn apply(target: &Target<'_>, time: Duration) -> Result<Change, BoxError> {
    let mut notes = Vec::new();
    let mut report = String::new();
    target.check_is_seen()?;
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
            true => false,
            false => match target.limiter.block(limit, key, time).await {
                Err(ChangeError::Store(error)) => return Err(error.into()),
                result => result.is_ok(),
            },
        };
        match (internal::block_by_name(&target.limiter, limit, key, time).await, on_counter) {
            (Ok(()), _) => {}
            (Err(error), true) => notes.push(format!(
                "only the key's present counter is blocked, so another period, algorithm or zone would end the block: {error}"
            )),
            (Err(error), false) => {
                return Err(format!("a limit that is leased, unlimited or per instance is blocked through the live overrides, but {error}").into());
            }
        }
        if internal::is_pool(limit) {
            notes.push("this blocks the whole pool, and so every tenant".to_owned());
        }
        let usage = target.limiter.peek(limit, key).await?;
        report += &format!(
            "{}: blocked for {}\n",
            heading(&usage),
            in_words(usage.blocked_for().unwrap_or_default())
        );
    }
    let is_address = matches!(&target.named.key[..], [value] if value.parse::<IpAddr>().is_ok());
    if is_address
        && target
            .counters
            .iter()
            .any(|(limit, key)| target.catalog.is_own(limit) && !key.to_string().starts_with("ip:"))
    {
        notes.push("the limit is not keyed by address, so a request from there that has a key of its own still passes".to_owned());
    }
    Ok(Change { report, notes, in_force_after: OVERRIDES_ARRIVE })
}
