//! The screen of one key.

use std::time::Duration;

use axum::Extension;
use maud::{Markup, html};
use tower_weir::{
    Key, Report, Usage,
    internal::{self, Activity, Totals},
};

use super::{
    charts::{self, Bar},
    parts::{self, Screen, action, ago, clock, grouped, key_address, readable, roughly, spans},
};
use crate::{
    console::{
        api::{Since, StoredKey},
        key_status::{self, LimitStatus},
        state::Current,
    },
    operator::refusals::{self, first_and_last},
};

const MAX_LIMITS: usize = 50;
const DAY: Duration = Duration::from_secs(86_400);

pub(super) async fn screen(
    Extension(current): Extension<Current>,
    StoredKey(key): StoredKey,
    Since(since): Since,
) -> Screen {
    let statuses = key_status::read(&current.catalog, &key).await?;
    let activity = refusals::activity(&current.catalog, since).await;
    let is_blocked = statuses.iter().any(|status| status.blocked_for.is_some());
    parts::screen(html! {
        .heading {
            h1 .key { (readable(&key)) }
            @if is_blocked { span .tag .bad { "Blocked" } }
            @if !statuses.is_empty() {
                .actions {
                    @if is_blocked { (action(&current, "unblock", "Unblock everywhere", None, &key)) }
                    (action(&current, "block", "Block everywhere", None, &key))
                }
            }
        }
        @if key.to_string().starts_with("s:") { p .quiet { "This is the hash of a secret, such as an API key." } }
        section {
            h2 { "Usage" }
            @if statuses.is_empty() {
                .card { .empty { p { "No limit in the rules file has keys of this kind. It may be a tenant of a fair limit." } } }
            }
            .grid { @for status in statuses.iter().take(MAX_LIMITS) { (limit_card(&current, &key, status)) } }
            @if statuses.len() > MAX_LIMITS { p .quiet { "And " (statuses.len() - MAX_LIMITS) " more limits." } }
        }
        section {
            .heading { h2 { "Refusals" } (spans(&format!("{}&", key_address(&key)), since)) }
            @match &activity {
                Ok(activity) => (refusal_cards(activity, &key, since)),
                Err(error) => .card { .empty { p { (error) } } },
            }
        }
    })
}

fn limit_card(current: &Current, key: &Key, status: &LimitStatus) -> Markup {
    let name = status.limit.name();
    let button = |call, label| action(current, call, label, Some(name), key);
    html! {
        article .card .padded data-limit=(name) {
            .title {
                h3 { (name) }
                @if status.is_in_shadow { span .tag { "In shadow" } }
                @if let Some(left) = status.blocked_for { span .tag .bad { "Blocked for " (roughly(left)) } }
            }
            @match &status.usage {
                Some(usage) if status.is_plan_known => (known_usage(usage)),
                Some(usage) => {
                    p .amount { (grouped(usage.used())) span .quiet { " used" } }
                    p .quiet { "The console cannot know this key's plan, so it shows no limit. Usage under a plan that has another period is not included." }
                },
                None => p .quiet { "This limit is counted in each instance's memory, which the console cannot read." },
            }
            @for one in &status.overrides {
                p {
                    span .tag .good { "Override" } " " (one.quota())
                    span .quiet { @match one.ends() { Some(end) => { " until " (clock(end, "%F %H:%M UTC")) }, None => " until it is cleared" } }
                }
            }
            @if let Some(report) = &status.report { (days(report)) }
            .actions {
                (button("override", "Override"))
                @if !status.overrides.is_empty() { (button("clear-override", "Clear override")) }
                @if status.usage.is_some() { (button("reset", "Reset")) }
                @if status.blocked_for.is_some() { (button("unblock", "Unblock")) } @else if !status.is_in_shadow { (button("block", "Block")) }
            }
        }
    }
}

fn known_usage(usage: &Usage) -> Markup {
    let quota = usage.limit().quota();
    let is_capped = !quota.is_unlimited() && !internal::is_uncapped(quota);
    let width = 100.0 * (usage.used() as f64 / quota.burst().max(1) as f64).min(1.0);
    html! {
        p .amount {
            (grouped(usage.used()))
            span .quiet { @if is_capped { " of " (grouped(quota.burst())) } " used" }
        }
        @if is_capped {
            svg .gauge viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                rect class=(if usage.remaining() == 0 { "refused" } else { "allowed" }) width=(format!("{width:.1}")) height="1" {}
            }
        }
        p .quiet {
            @if is_capped { (quota) } @else { "Unlimited" }
            @if is_capped && !usage.reset().is_zero() { " · resets in " (roughly(usage.reset())) }
            @if usage.credits() > 0 { " · " (grouped(usage.credits())) " credits left" }
            @if is_capped && usage.overage() > 0 { " · " (grouped(usage.overage())) " in overage" }
        }
    }
}

/// A billing period by UTC day. A period that is long or shorter than a few days has no useful chart.
fn days(report: &Report) -> Markup {
    let period = report.time();
    let last = period.end - Duration::from_millis(1);
    let times = std::iter::successors(Some(period.start), |time| Some(*time + DAY));
    let dates = times.map(|time| clock(time, "%F")).take_while(|date| *date <= clock(last, "%F"));
    let dates = Vec::from_iter(dates.take(367));
    if dates.len() < 3 {
        return html! {};
    }
    let bar = |date: &String| {
        let day = report.days().find(|day| day.date() == *date);
        let [units, credits] = day.map_or([0, 0], |day| [day.units(), day.credits()]);
        let title = format!("{date}: {} units and {} credits", grouped(units), grouped(credits));
        Bar { parts: vec![("allowed", units), ("shadow", credits)], title }
    };
    let middle = period.start + DAY * (dates.len() / 2) as u32;
    let labels = [period.start, middle, last].map(|time| clock(time, "%-d %b"));
    charts::chart(&Vec::from_iter(dates.iter().map(bar)), "per day", labels)
}

fn refusal_cards(activity: &Activity, key: &Key, since: Duration) -> Markup {
    let own = Vec::from_iter(activity.refusals.iter().filter(|one| one.key == *key));
    html! {
        @if own.is_empty() {
            .card { .empty { p { "This key is not among those that were refused in the last " (roughly(since)) "." } } }
        }
        .grid {
            @for one in own {
                @let [first, last] = first_and_last(activity, one);
                @let buckets = refusals::series(activity, one).into_iter().map(|refused| Totals { refused, ..Totals::default() });
                article .card .padded {
                    .title { h3 { (one.limit) } span .quiet { "first " (ago(first, activity.now)) ", last " (ago(last, activity.now)) } }
                    p .legend { span { i .swatch .refused {} (grouped(one.total)) " refused" } }
                    (charts::decisions(activity, &Vec::from_iter(buckets)))
                }
            }
        }
    }
}
