//! The outcome as one page, with no script and nothing from outside.

use std::time::Duration;

use tower_weir::replay::LimitReport;

use super::outcome::{Outcome, Summary, summary, time};
use crate::commands::plural::counted;

const LISTED: usize = 50;
const LEFT: f64 = 60.0;
const WIDTH: f64 = 820.0;
const TOP: f64 = 24.0;
const HEIGHT: f64 = 160.0;

/// One column of a chart.
struct Bar {
    all: u64,
    denied: u64,
    tooltip: String,
}

pub(super) fn page(outcome: &Outcome) -> String {
    let Outcome { requests, denied, skipped, .. } = outcome;
    let requests = counted(*requests, "request", "requests");
    let skipped = counted(*skipped, "line was", "lines were");
    let mut page = format!(
        "{}<p>Of {requests}, {denied} would have been denied. {skipped} skipped.</p>\n",
        include_str!("head.html")
    );
    page.extend(
        outcome.diagnostics.iter().map(|note| format!("<p>Note: {}</p>\n", escape(&note.to_string()))),
    );
    page += &timeline(outcome);
    for report in &outcome.limits {
        let Summary { denied_keys, peaks: [p50, p99, max] } = summary(report);
        let name = escape(report.limit.name());
        let quota = report.limit.quota();
        let keys = report.keys.len();
        page += &format!(
            "<h2>{name}: {quota}</h2>\n<p>{} denials, for {denied_keys} of {keys} clients. ",
            report.denied
        );
        page += &format!(
            "Within one period, half asked for at most {p50}, 99% for at most {p99}, and one for {max}.</p>\n"
        );
        if keys > 0 {
            page += &peaks(report, max);
        }
        if denied_keys > 0 {
            page += "<table>\n<tr><th>Clients that would be hit<th>Denied<th>Requests<th>Peak\n";
            for key in &report.keys[..denied_keys.min(LISTED)] {
                page += &format!(
                    "<tr><td>{}<td>{}<td>{}<td>{}\n",
                    escape(&outcome.client(&key.key)),
                    key.denied,
                    key.requests,
                    key.peak
                );
            }
            page += "</table>\n";
        }
        if denied_keys > LISTED {
            page += &format!("<p>And {} more.</p>\n", denied_keys - LISTED);
        }
    }
    page
}

fn timeline(outcome: &Outcome) -> String {
    let Some((first, last)) = outcome.times else { return String::new() };
    let bar = |(index, &(all, denied)): (u64, &(u64, u64))| Bar {
        all,
        denied,
        tooltip: format!(
            "{}: {}, {denied} denied",
            time(first + index * outcome.span_ms()),
            counted(all, "request", "requests")
        ),
    };
    let labels = label(0.0, "start", &time(first)) + &label(1.0, "end", &time(last));
    let span = humantime::format_duration(Duration::from_millis(outcome.span_ms()));
    let chart = chart(&Vec::from_iter((0..).zip(&outcome.spans).map(bar)), |count| count, &labels);
    format!(
        "<h2>Requests over time</h2>\n<p>Requests in each {span}: <b class=passed>admitted</b> and <b class=denied>denied</b>.</p>\n{chart}"
    )
}

/// Each column holds the peaks up to a power of two. A few busy clients matter most, so heights are logarithmic too.
fn peaks(report: &LimitReport, max: u64) -> String {
    let quota = Some(report.limit.quota()).filter(|quota| !quota.is_unlimited());
    let column = |peak: u64| peak.saturating_sub(1).checked_ilog2().map_or(0, |log| log as usize + 1);
    let mut counts = vec![(0, 0); column(max.max(quota.map_or(0, |quota| quota.limit()))) + 2];
    for key in &report.keys {
        let (all, denied) = &mut counts[column(key.peak)];
        (*all, *denied) = (*all + 1, *denied + u64::from(key.denied > 0));
    }
    let place = |peak: f64| (peak.max(0.5).log2() + 1.0) / counts.len() as f64;
    let ticks =
        (0..counts.len() - 1).step_by(counts.len().div_ceil(14)).map(|power| 2_f64.powi(power as i32));
    let mut labels: String = ticks.map(|peak| label(place(peak), "middle", &peak.to_string())).collect();
    if let Some(limit) = quota.map(|quota| quota.limit()) {
        let x = LEFT + WIDTH * place(limit as f64);
        let bottom = TOP + HEIGHT;
        labels += &format!(
            r#"<line class="limit" x1="{x:.1}" x2="{x:.1}" y1="16" y2="{bottom}"/><text x="{x:.1}" y="12" text-anchor="middle">limit: {limit}</text>"#
        );
    }
    let bar = |(power, &(all, denied)): (i32, &(u64, u64))| Bar {
        all,
        denied,
        tooltip: format!("peak up to {}: {all} clients, {denied} hit", 2_f64.powi(power)),
    };
    let chart = chart(&Vec::from_iter((0..).zip(&counts).map(bar)), f64::ln_1p, &labels);
    format!(
        "<p>Clients by their peak, on logarithmic scales: <b class=passed>never denied</b> and <b class=denied>hit</b>.</p>\n{chart}"
    )
}

fn chart(bars: &[Bar], scale: fn(f64) -> f64, labels: &str) -> String {
    let tallest = bars.iter().map(|bar| bar.all).max().unwrap_or(0).max(1);
    let width = WIDTH / bars.len() as f64;
    let bottom = TOP + HEIGHT;
    let mut svg = format!(
        r#"<svg viewBox="0 0 890 210" role="img"><text x="54" y="{}" text-anchor="end">{tallest}</text>"#,
        TOP + 4.0
    );
    svg += &format!(
        r#"<text x="54" y="{bottom}" text-anchor="end">0</text><line x1="{LEFT}" x2="{}" y1="{bottom}" y2="{bottom}"/>"#,
        LEFT + WIDTH
    );
    for (index, bar) in bars.iter().enumerate() {
        svg += &format!("<g><title>{}</title>", bar.tooltip);
        for (class, count) in
            [("passed", bar.all), ("denied", bar.denied)].into_iter().filter(|(_, count)| *count > 0)
        {
            let x = LEFT + width * (index as f64 + 0.05);
            let height = (HEIGHT * scale(count as f64) / scale(tallest as f64)).max(1.0);
            svg += &format!(
                r#"<rect class="{class}" x="{x:.1}" y="{:.1}" width="{:.1}" height="{height:.1}"/>"#,
                bottom - height,
                0.9 * width
            );
        }
        svg += "</g>";
    }
    svg + labels + "</svg>\n"
}

/// Text under a chart, at this share of its width.
fn label(share: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{:.1}" y="202" text-anchor="{anchor}">{text}</text>"#, LEFT + WIDTH * share)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
