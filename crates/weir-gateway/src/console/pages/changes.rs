//! The screen of the blocks and overrides that operators have set.

use std::time::SystemTime;

use axum::Extension;
use maud::{Markup, html};
use tower_weir::internal;

use super::parts::{self, Screen, action, clock, key_link, roughly};
use crate::console::{key_status::live_overrides, state::Current};

const MAX_ROWS: usize = 500;

pub(super) async fn screen(Extension(current): Extension<Current>) -> Screen {
    let limiter = current.catalog.limiter()?;
    let overrides = live_overrides(&limiter).await?;
    let mut blocks = internal::named_blocks(&limiter);
    blocks.sort_by_cached_key(|(limit, key, _)| (key.to_string(), limit.clone()));
    let now = SystemTime::now();
    parts::screen(html! {
        .heading {
            h1 { "Blocks and overrides" }
            @if current.is_read_only { span .tag { "Read-only" } }
        }
        section {
            h2 { "Blocks" }
            .card {
                @if blocks.is_empty() {
                    .empty { strong { "No operator has blocked a key" } p { "A block that a limit has started by itself shows on its key's screen." } }
                } @else {
                    table #blocks {
                        thead { tr { th { "Key" } th { "Limit" } th { "Ends" } td {} } }
                        tbody {
                            @for (limit, key, left) in blocks.iter().take(MAX_ROWS) {
                                tr {
                                    td { (key_link(key)) } td { (limit) } td { (ends(Some(now + *left), now)) }
                                    td .number { (action(&current, "unblock", "Lift", Some(limit), key)) }
                                }
                            }
                        }
                    }
                }
            }
            (more(blocks.len()))
        }
        section {
            h2 { "Overrides" }
            .card {
                @if overrides.is_empty() {
                    .empty { strong { "No key has a live override" } p { "Find a key to give it another rate." } }
                } @else {
                    table #overrides {
                        thead { tr { th { "Key" } th { "Limit" } th { "Rate" } th .wide { "Ends" } td {} } }
                        tbody {
                            @for one in overrides.iter().take(MAX_ROWS) {
                                tr {
                                    td { (key_link(one.key())) } td { (one.limit_name()) } td { (one.quota()) }
                                    td .wide { (ends(one.ends(), now)) }
                                    td .number { (action(&current, "clear-override", "Clear", Some(one.limit_name()), one.key())) }
                                }
                            }
                        }
                    }
                }
            }
            (more(overrides.len()))
        }
    })
}

fn ends(time: Option<SystemTime>, now: SystemTime) -> Markup {
    html! {
        @match time {
            Some(time) => span title=(clock(time, "%F %T UTC")) { "in " (roughly(time.duration_since(now).unwrap_or_default())) },
            None => "when it is cleared",
        }
    }
}

fn more(rows: usize) -> Markup {
    html! { @if rows > MAX_ROWS { p .quiet { "And " (rows - MAX_ROWS) " more. " code { "weir overrides" } " lists them all." } } }
}
