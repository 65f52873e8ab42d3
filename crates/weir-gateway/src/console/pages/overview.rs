//! The first screen: who is refused, how each limit fares, and how the instances are.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use axum::Extension;
use maud::{Markup, html};
use tower_weir::{
    Limit,
    internal::{Activity, Instance, Totals},
};

use super::{
    charts,
    parts::{self, Screen, ago, grouped, key_link, roughly, spans},
};
use crate::{
    console::{api::Since, state::Current},
    operator::refusals::{self, first_and_last},
};

const MAX_KEYS: usize = 20;
const MAX_LIMITS: usize = 24;
/// An instance reports every 5 s while it has traffic. After this long, it has none, has stopped, or cannot reach Redis.
const SILENT_AFTER: Duration = Duration::from_secs(20);

pub(super) async fn screen(Extension(current): Extension<Current>, Since(since): Since) -> Screen {
    let activity = refusals::activity(&current.catalog, since).await?;
    let mut all = Totals::default();
    activity.limits.values().flatten().for_each(|totals| all += *totals);
    let share = 100.0 * all.refused as f64 / all.allowed.saturating_add(all.refused).max(1) as f64;
    let reporting = activity.instances.iter().filter(|instance| !is_silent(instance, &activity)).count();
    parts::screen(html! {
        .heading {
            h1 { "Overview" }
            @if current.is_read_only { span .tag { "Read-only" } }
            (spans("#/overview?", since))
        }
        dl .figures {
            div { dt { i .swatch .allowed {} "Allowed" } dd { (grouped(all.allowed)) } }
            div { dt { i .swatch .refused {} "Refused" } dd { (grouped(all.refused)) } }
            div { dt { "Share refused" } dd { (format!("{share:.1}%")) } }
            div { dt { "Instances reporting" } dd { (reporting) } }
        }
        section {
            h2 { "Refused most" }
            .card { (refused_keys(&activity, since)) }
        }
        (limits(&activity, &current.catalog.limits()))
        (instances(&activity))
    })
}

fn refused_keys(activity: &Activity, since: Duration) -> Markup {
    html! {
        @if activity.limits.is_empty() {
            .empty {
                strong { "No traffic in the last " (roughly(since)) }
                p { "Send a request through a limit, and it shows here within a few seconds." }
            }
        } @else if activity.refusals.is_empty() {
            .empty { strong { "Nobody was refused in the last " (roughly(since)) } }
        } @else {
            table #refused {
                thead { tr {
                    th { "Key" } th { "Limit" } th .number { "Refused" }
                    th .wide { "Over time" } th .wide { "First" } th .wide { "Last" }
                } }
                tbody {
                    @for one in activity.refusals.iter().take(MAX_KEYS) {
                        @let [first, last] = first_and_last(activity, one);
                        tr {
                            td { (key_link(&one.key)) }
                            td { (one.limit) }
                            td .number { (grouped(one.total)) }
                            td .wide { (charts::sparkline(&refusals::series(activity, one))) }
                            td .wide .quiet { (ago(first, activity.now)) }
                            td .wide .quiet { (ago(last, activity.now)) }
                        }
                    }
                }
            }
        }
    }
}

fn limits(activity: &Activity, known: &[Limit]) -> Markup {
    let rates: HashMap<&str, _> = known.iter().map(|limit| (limit.name(), limit.quota())).collect();
    let idle = vec![Totals::default(); activity.buckets];
    let without_traffic = known.iter().map(Limit::name).filter(|name| !activity.limits.contains_key(*name));
    let with_traffic = activity.limits.iter().map(|(name, buckets)| (name.as_str(), buckets));
    let mut limits = Vec::new();
    for (name, buckets) in with_traffic.chain(without_traffic.map(|name| (name, &idle))) {
        let mut sum = Totals::default();
        buckets.iter().for_each(|totals| sum += *totals);
        limits.push((name, buckets, sum));
    }
    // Limits that refuse come first. The order is otherwise by name, so that the cards stay in place as the page updates.
    limits.sort_by_key(|(name, _, sum)| (Reverse((sum.refused > 0, *sum != Totals::default())), *name));
    html! {
        section {
            h2 { "Limits" }
            .grid {
                @for (name, buckets, sum) in limits.iter().take(MAX_LIMITS) {
                    article .card .padded {
                        .title {
                            h3 { (name) }
                            @if let Some(rate) = rates.get(name) { span .quiet title="The rate in the rules file" { (rate) " in the file" } }
                        }
                        p .legend {
                            span { i .swatch .allowed {} (grouped(sum.allowed)) " allowed" }
                            span { i .swatch .refused {} (grouped(sum.refused)) " refused" }
                            @if sum.shadow > 0 { span { i .swatch .shadow {} (grouped(sum.shadow)) " refused in shadow" } }
                        }
                        (charts::decisions(activity, buckets))
                    }
                }
            }
            @if limits.len() > MAX_LIMITS { p .quiet { "And " (limits.len() - MAX_LIMITS) " more limits." } }
        }
    }
}

fn is_silent(instance: &Instance, activity: &Activity) -> bool {
    activity.now.duration_since(instance.reported_at).is_ok_and(|age| age > SILENT_AFTER)
}

fn instances(activity: &Activity) -> Markup {
    html! {
        section {
            h2 { "Instances" }
            .card {
                @if activity.instances.is_empty() {
                    .empty { p { "An instance shows here once it has had traffic." } }
                } @else {
                    table #instances {
                        thead { tr { th { "Instance" } th { "Health" } th .number { "Pending usage" } th .wide { "Last report" } } }
                        tbody {
                            @for instance in &activity.instances {
                                tr {
                                    td .key { (instance.name) }
                                    td {
                                        @if is_silent(instance, activity) {
                                            span .tag title="It has no traffic, has stopped, or cannot reach Redis." { "Silent" }
                                        } @else if instance.problems.is_empty() {
                                            span .tag .good { "Healthy" }
                                        }
                                        @for problem in &instance.problems { " " span .tag .bad { (problem) } }
                                    }
                                    td .number { (grouped(instance.pending)) }
                                    td .wide .quiet { (ago(instance.reported_at, activity.now)) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
