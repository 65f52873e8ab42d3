//! `override` and `overrides`.

use std::{path::Path, time::Duration};

use tokio::time::sleep;
use tower_weir::{Algorithm, BoxError, Key, Limit, Override, Quota, internal};

use super::{
    catalog::Catalog,
    note::note,
    target::{OVERRIDES_ARRIVE, Target, in_words},
};
use crate::cli::Counter;

/// Sets the override, or without a `rate` clears it.
pub(crate) async fn change(
    counter: &Counter,
    rate: Option<&str>,
    time: Option<Duration>,
) -> Result<String, BoxError> {
    // An override can outlive its limit, whose name the file then no longer knows.
    if let (None, true, [stored]) = (rate, counter.stored, &counter.key[..]) {
        let limit = Limit::new(&counter.limit, Quota::unlimited());
        let key = Key::from_stored(stored.trim())?;
        let limiter = Catalog::load(&counter.file)?.limiter()?;
        if limiter.clear_override(&limit, &key).await? {
            sleep(OVERRIDES_ARRIVE).await;
            return Ok(format!("{} {key}: override cleared\n", limit.name().escape_debug()));
        }
    }
    let target = Target::find(counter).await?;
    let Target { limiter, counters, .. } = &target;
    // An address stands for the client at it, as in the file. Otherwise anybody could claim the override by sending that text.
    let (limit, key) = counters.last().ok_or("the KEY names no counter")?;
    let name = limit.name().escape_debug();
    let Some(rate) = rate else {
        let had_one = limiter.clear_override(limit, key).await?;
        sleep(if had_one { OVERRIDES_ARRIVE } else { Duration::ZERO }).await;
        return Ok(format!(
            "{name} {key}: {}\n",
            if had_one { "override cleared" } else { "there is no live override" }
        ));
    };
    let usual = limit.quota();
    let on_usual = usual.with_rate(rate)?;
    // A timed override keeps what it does not name of the permanent one beneath it.
    let is_beneath = |one: &&Override| {
        (one.limit_name(), one.key(), one.ends()) == (limit.name(), key, None) && !one.quota().is_unlimited()
    };
    let beneath = limiter.overrides().await?.iter().find(is_beneath).map(Override::quota);
    let is_rate = |quota: &Quota| time.is_some() && !internal::is_billing_period(*quota);
    let quota = beneath.filter(is_rate).map_or(Ok(on_usual), |beneath| beneath.with_rate(rate))?;
    target.check_is_seen(counter)?;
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
        note(format_args!("this has ended the timed override {}", timed.quota()));
    }
    if !quota.is_unlimited() && !internal::share_counts(quota, usual) {
        note(format_args!(
            "the period or the algorithm differs from that of {usual}, so the key starts afresh"
        ));
    }
    let usage = limiter.peek(limit, key).await.ok();
    if let Some(in_force) = usage
        .as_ref()
        .map(|usage| usage.limit().quota())
        .filter(|in_force| typed.is_some_and(|typed| typed != *in_force))
    {
        note(format_args!("with what it keeps of the key's plan, that is {in_force}"));
    }
    if let Some(left) = usage.and_then(|usage| usage.blocked_for()) {
        note(format_args!("the key stays blocked for {}; `weir unblock` lifts that", in_words(left)));
    }
    let live = limiter.overrides().await?;
    sleep(OVERRIDES_ARRIVE).await;
    Ok(live.iter().filter(|one| (one.limit_name(), one.key()) == (limit.name(), key)).map(line).collect())
}

pub(crate) async fn list(file: &Path) -> Result<String, BoxError> {
    let limiter = Catalog::load(file)?.limiter()?;
    let live = limiter.overrides().await?;
    let mut blocks =
        Vec::from_iter(internal::named_blocks(&limiter).into_iter().map(|(limit, key, left)| {
            format!("{} {key}: blocked for {}\n", limit.escape_debug(), in_words(left))
        }));
    blocks.sort();
    let lines: String = live.iter().map(line).chain(blocks).collect();
    Ok(if lines.is_empty() { "there are no live overrides\n".to_owned() } else { lines })
}

fn line(one: &Override) -> String {
    let ends = one
        .ends()
        .map_or("it is cleared".to_owned(), |time| humantime::format_rfc3339_seconds(time).to_string());
    format!("{} {}: {} until {ends}\n", one.limit_name().escape_debug(), one.key(), one.quota())
}
