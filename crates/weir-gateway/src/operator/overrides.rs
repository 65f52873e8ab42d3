//! Sets and clears live overrides.

use std::time::Duration;

use tower_weir::{Algorithm, BoxError, Key, Limit, Override, Quota, internal};

use super::{
    catalog::Catalog,
    target::{Change, Named, OVERRIDES_ARRIVE, Target, in_words},
};

/// An address stands for the client at it, as in the file. Otherwise anybody could claim the override by sending that text.
fn counter<'a>(target: &'a Target<'_>) -> Result<&'a (Limit, Key), BoxError> {
    Ok(target.counters.last().ok_or("the KEY names no counter")?)
}

pub(crate) async fn clear(catalog: &Catalog, named: &Named) -> Result<Change, BoxError> {
    let change = |(limit, key): &(Limit, Key), result: &str, in_force_after| Change {
        report: format!("{} {key}: {result}\n", limit.name().escape_debug()),
        notes: Vec::new(),
        in_force_after,
    };
    if let Some(counter) = named.by_name_alone()?
        && catalog.limiter()?.clear_override(&counter.0, &counter.1).await?
    {
        return Ok(change(&counter, "override cleared", OVERRIDES_ARRIVE));
    }
    let target = Target::find(catalog, named).await?;
    let counter @ (limit, key) = counter(&target)?;
    Ok(match target.limiter.clear_override(limit, key).await? {
        true => change(counter, "override cleared", OVERRIDES_ARRIVE),
        false => change(counter, "there is no live override", Duration::ZERO),
    })
}

pub(crate) async fn set(target: &Target<'_>, rate: &str, time: Option<Duration>) -> Result<Change, BoxError> {
    let limiter = &target.limiter;
    let (limit, key) = counter(target)?;
    let mut notes = Vec::new();
    let usual = limit.quota();
    let on_usual = usual.with_rate(rate)?;
    // A timed override keeps what it does not name of the permanent one beneath it.
    let is_beneath = |one: &&Override| {
        (one.limit_name(), one.key(), one.ends()) == (limit.name(), key, None) && !one.quota().is_unlimited()
    };
    let beneath = limiter.overrides().await?.iter().find(is_beneath).map(Override::quota);
    let is_rate = |quota: &Quota| time.is_some() && !internal::is_billing_period(*quota);
    let quota = beneath.filter(is_rate).map_or(Ok(on_usual), |beneath| beneath.with_rate(rate))?;
    target.check_is_seen()?;
    if quota.algorithm() == Algorithm::Concurrent && target.catalog.cannot_hold_slots(limit) {
        return Err("`forward_auth` and [envoy] never see a request end, so they cannot count those in flight; give a rate".into());
    }
    // A billing period stays as it was typed, so that each instance fills it in from the key's own plan.
    let typed = rate.parse().ok().filter(|typed| internal::is_billing_period(*typed));
    let is_timed =
        |one: &Override| (one.limit_name(), one.key()) == (limit.name(), key) && one.ends().is_some();
    let timed = limiter.overrides().await?.into_iter().find(is_timed);
    limiter.set_override(limit, key, typed.unwrap_or(quota), time).await?;
    if let Some(timed) = timed {
        notes.push(format!("this has ended the timed override {}", timed.quota()));
    }
    if !quota.is_unlimited() && !internal::share_counts(quota, usual) {
        notes.push(format!(
            "the period or the algorithm differs from that of {usual}, so the key starts afresh"
        ));
    }
    let usage = limiter.peek(limit, key).await.ok();
    if let Some(in_force) = usage
        .as_ref()
        .map(|usage| usage.limit().quota())
        .filter(|in_force| typed.is_some_and(|typed| typed != *in_force))
    {
        notes.push(format!("with what it keeps of the key's plan, that is {in_force}"));
    }
    if let Some(left) = usage.and_then(|usage| usage.blocked_for()) {
        notes.push(format!("the key stays blocked for {}; `weir unblock` lifts that", in_words(left)));
    }
    let live = limiter.overrides().await?;
    let report =
        live.iter().filter(|one| (one.limit_name(), one.key()) == (limit.name(), key)).map(line).collect();
    Ok(Change { report, notes, in_force_after: OVERRIDES_ARRIVE })
}

pub(crate) fn line(one: &Override) -> String {
    let ends = one
        .ends()
        .map_or("it is cleared".to_owned(), |time| humantime::format_rfc3339_seconds(time).to_string());
    format!("{} {}: {} until {ends}\n", one.limit_name().escape_debug(), one.key(), one.quota())
}
