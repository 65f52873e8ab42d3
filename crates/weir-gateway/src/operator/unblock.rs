use tower_weir::{BoxError, internal};

use super::{
    catalog::Catalog,
    target::{Change, DENIALS_END, Named, OVERRIDES_ARRIVE, Target, heading, out_of_reach},
};

pub(crate) async fn apply(catalog: &Catalog, named: &Named) -> Result<Change, BoxError> {
    if let (Err(unknown), Some((limit, key))) = (catalog.limit(&named.limit), named.by_name_alone()?) {
        let limiter = catalog.limiter()?;
        limiter.overrides().await?;
        if !internal::named_blocks(&limiter)
            .iter()
            .any(|(name, blocked, _)| name == limit.name() && *blocked == key)
        {
            return Err(unknown);
        }
        limiter.unblock(&limit, &key).await?;
        let report = format!("{} {key}: unblocked\n", limit.name().escape_debug());
        return Ok(Change { report, notes: Vec::new(), in_force_after: OVERRIDES_ARRIVE });
    }
    let target = Target::find(catalog, named).await?;
    let mut notes = target.notes.clone();
    let mut report = String::new();
    let was_by_name = target.counters.iter().any(|(limit, key)| target.named_block(limit, key).is_some());
    for (limit, key) in &target.counters {
        if internal::is_per_instance(limit) && !was_by_name {
            return Err(out_of_reach(limit));
        }
        let usage = target.limiter.peek(limit, key).await?;
        target.limiter.unblock(limit, key).await?;
        let result = if usage.blocked_for().is_some() { "unblocked" } else { "there is no block" };
        if usage.blocked_for().is_some() && usage.used() > 0 && usage.used() >= usage.limit().quota().burst()
        {
            notes.push(
                "the key has used up its quota, so it is still refused; a reset also forgets its usage"
                    .to_owned(),
            );
        }
        report += &format!("{}: {result}\n", heading(&usage));
    }
    if let Some(error) = &target.unread {
        return Err(format!(
            "the usual counter is unblocked, but a block by `weir block` would stay: {error}"
        )
        .into());
    }
    Ok(Change { report, notes, in_force_after: if was_by_name { OVERRIDES_ARRIVE } else { DENIALS_END } })
}
