use std::{collections::HashMap, io::Write};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tower_weir::{BoxError, Key, Limit, Limiter, Quota, StoreError, Top, Usage, internal};

use super::{note::note, plural::counted, progress::Progress, refused};
use crate::{cli, operator::Catalog};

pub(crate) async fn run(command: &cli::Top) -> Result<String, BoxError> {
    let catalog = Catalog::load(&command.file)?;
    let name = command.limit.as_deref();
    let as_json = command.json;
    if command.refused {
        return refused::report(&catalog, name, command.since, as_json).await;
    }
    let limits =
        name.map_or_else(|| Ok(catalog.limits()), |name| catalog.limit(name).map(|limit| vec![limit]))?;
    // If Redis is the reason that the refusals cannot be read, the scan says so.
    if !as_json && let Ok(refusals) = refused::report(&catalog, name, command.since, false).await {
        let _ = writeln!(std::io::stdout(), "{refusals}");
    }
    let limiter = catalog.limiter()?;
    let mut progress = Progress::new("counters read");
    let plans = stored_plans(&catalog, &limiter, &limits).await?;
    let quota_of = |limit: &Limit, key: &Key| {
        let planned = plans.get(limit.name()).and_then(|quotas| quotas.get(key)).copied();
        planned.unwrap_or_else(|| catalog.quota_of(limit, key))
    };
    let tops = limiter.top(limits, quota_of, |read| progress.show(read)).await;
    drop(progress);

    let tops = tops?;
    for top in &tops {
        let name = top.limit.name();
        if internal::is_per_instance(&top.limit) {
            note(format_args!(
                "limit {name:?} is counted in each instance's memory, which this command cannot reach"
            ));
        } else if top.other_counters > 0 {
            note(format_args!(
                "limit {name:?} has {} more counters of another period or algorithm, which were not read",
                top.other_counters
            ));
        }
    }
    if as_json {
        return Ok(format!("{}\n", Value::from_iter(tops.iter().map(to_json))));
    }
    let caveat = "Quotas are those of the file, of stored plans and of live overrides. What an application's `quota_fn` gives a key is not known here.\n";
    Ok(tops.iter().map(to_text).collect::<String>() + caveat)
}

/// The quota of each key that has a count, by the name of each limit whose plans are stored.
async fn stored_plans(
    catalog: &Catalog,
    limiter: &Limiter,
    limits: &[Limit],
) -> Result<HashMap<String, HashMap<Key, Quota>>, StoreError> {
    let limits = Vec::from_iter(limits.iter().filter(|limit| catalog.has_stored_plans(limit)).cloned());
    let mut plans = HashMap::<String, HashMap<Key, Quota>>::new();
    if limits.is_empty() {
        return Ok(plans);
    }
    let read =
        async |(index, key): (usize, Key)| Ok((catalog.with_plan(limiter, &limits[index], &key).await?, key));
    let keys = internal::stored_keys(limiter, &limits, |_, _| true).await?;
    let mut planned = stream::iter(keys).map(read).buffer_unordered(128);
    while let Some((limit, key)) = planned.try_next().await? {
        plans.entry(limit.name().to_owned()).or_default().insert(key, limit.quota());
    }
    Ok(plans)
}

fn to_json(top: &Top) -> Value {
    let row = |usage: &Usage| {
        let mut row = json!({ "key": usage.key().to_string(), "used": usage.used(), "remaining": usage.remaining(), "blocked": usage.blocked_for().is_some() });
        if internal::is_billing_period(usage.limit().quota()) {
            row["credits"] = usage.credits().into();
            row["credits_spent"] = usage.credits_spent().into();
            row["overage"] = usage.overage().into();
        }
        if let Some(tenant) = usage.tenant() {
            row["tenant"] = tenant.to_string().into();
        }
        row
    };
    let mut json = json!({ "limit": top.limit.name(), "keys": top.keys, "at_limit": top.at_limit, "top": Value::from_iter(top.usages.iter().map(row)) });
    if top.tenants > 0 {
        (json["tenants"], json["shares"]) = (top.tenants.into(), top.shares.iter().map(row).collect());
    }
    json
}

fn to_text(top: &Top) -> String {
    let Top { limit, keys, at_limit, usages, .. } = top;
    let keys = counted(*keys, "key", "keys");
    let mut text =
        format!("{} ({}): {keys}, {at_limit} at the limit\n", limit.name().escape_debug(), limit.quota());
    if !usages.is_empty() || top.tenants > 0 {
        text += "        used    remaining  key\n";
    }
    for usage in usages {
        let block =
            usage.blocked_for().map(|time| format!("  blocked for {} s", time.as_secs())).unwrap_or_default();
        let amounts = [
            (usage.credits(), "credits left"),
            (usage.credits_spent(), "credits spent"),
            (usage.overage(), "overage"),
        ];
        let billing = String::from_iter(
            amounts.iter().filter(|(units, _)| *units > 0).map(|(units, what)| format!("  {units} {what}")),
        );
        text += &format!("{:>12} {:>12}  {}{billing}{block}\n", usage.used(), usage.remaining(), usage.key());
    }
    if top.tenants > 0 {
        text += &format!("  shared by {} tenants\n", top.tenants);
    }
    for (usage, tenant) in top.shares.iter().filter_map(|usage| Some((usage, usage.tenant()?))) {
        text += &format!("{:>12} {:>12}  {tenant} in {}\n", usage.used(), usage.remaining(), usage.key());
    }
    text + "\n"
}
