//! The small pieces that several screens have.

use std::time::{Duration, SystemTime};

use axum::response::Html;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tower_weir::Key;

use crate::console::{error::ApiError, state::Current};

pub(super) type Screen = Result<Html<String>, ApiError>;

pub(super) fn screen(content: Markup) -> Screen {
    Ok(Html(content.into_string()))
}

/// A number with commas between its thousands.
pub(super) fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// A time in UTC, in a `format` such as `%H:%M`.
pub(super) fn clock(time: SystemTime, format: &str) -> String {
    jiff::Timestamp::try_from(time).unwrap_or_default().strftime(format).to_string()
}

/// A length of time, rounded to its largest unit.
pub(super) fn roughly(time: Duration) -> String {
    match time.as_secs() {
        seconds @ 0..90 => format!("{seconds} s"),
        seconds @ 90..5400 => format!("{} min", (seconds + 30) / 60),
        seconds @ 5400..129_600 => format!("{} h", (seconds + 1800) / 3600),
        seconds => format!("{} days", (seconds + 43_200) / 86_400),
    }
}

pub(super) fn ago(time: SystemTime, now: SystemTime) -> Markup {
    let age = now.duration_since(time).unwrap_or_default();
    html! {
        span title={ (clock(time, "%F %T")) " UTC" } {
            @if age < Duration::from_secs(15) { "now" } @else { (roughly(age)) " ago" }
        }
    }
}

/// A key as a person would write it. A character that could hide or reorder others is shown as an escape.
pub(super) fn readable(key: &Key) -> String {
    let stored = key.to_string();
    let decoded = percent_decode_str(&stored).decode_utf8_lossy();
    let shown = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    decoded.chars().map(shown).collect()
}

pub(super) fn key_address(key: &Key) -> String {
    format!("#/key?key={}", utf8_percent_encode(&key.to_string(), NON_ALPHANUMERIC))
}

pub(super) fn key_link(key: &Key) -> Markup {
    html! { a .key href=(key_address(key)) { (readable(key)) } }
}

/// The links that choose how far a screen looks back. `start` is the screen's address up to the parameter.
pub(super) fn spans(start: &str, chosen: Duration) -> Markup {
    let spans = [
        ("5m", "5 min", 300),
        ("15m", "15 min", 900),
        ("1h", "1 h", 3600),
        ("6h", "6 h", 21_600),
        ("24h", "24 h", 86_400),
    ];
    html! {
        nav .spans aria-label="Time span" {
            @for (parameter, label, seconds) in spans {
                a href={ (start) "since=" (parameter) } aria-current=[(chosen.as_secs() == seconds).then_some("true")] { (label) }
            }
        }
    }
}

/// A button that asks, and then makes the API's call of this `name`. A console that is read-only has none.
pub(super) fn action(current: &Current, name: &str, label: &str, limit: Option<&str>, key: &Key) -> Markup {
    html! {
        @if !current.is_read_only {
            button type="button" data-action=(name) data-limit=[limit] data-key=(key) data-shown=(readable(key)) { (label) }
        }
    }
}
