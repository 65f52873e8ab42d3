//! Bar charts in SVG. They stretch to any width, so their labels are HTML beside them.

use maud::{Markup, html};
use tower_weir::internal::{Activity, Totals};

use super::parts::{clock, grouped, roughly};
use crate::operator::refusals::bucket_start;

const HEIGHT: f64 = 100.0;
/// A bar that is not empty has at least this height, so that one refusal shows beside a million admissions.
const MIN_HEIGHT: f64 = 2.5;

pub(super) struct Bar {
    /// The values from the bottom up, each with its class in the style sheet.
    pub(super) parts: Vec<(&'static str, u64)>,
    /// What a pointer on it shows.
    pub(super) title: String,
}

/// A limit's or a key's decisions in each bucket of the `activity`.
pub(super) fn decisions(activity: &Activity, buckets: &[Totals]) -> Markup {
    let bar = |(index, totals): (usize, &Totals)| {
        let parts = [("allowed", totals.allowed), ("refused", totals.refused), ("shadow", totals.shadow)];
        let words = ["allowed", "refused", "refused in shadow"];
        let counts = parts.iter().zip(words).filter(|((_, count), _)| *count > 0);
        let counts = Vec::from_iter(counts.map(|((_, count), word)| format!("{} {word}", grouped(*count))));
        let time = clock(bucket_start(activity, index), "%T");
        Bar { parts: parts.to_vec(), title: format!("{time} UTC: {}", counts.join(", ")) }
    };
    let bars = Vec::from_iter(buckets.iter().enumerate().map(bar));
    let label = |index| clock(bucket_start(activity, index), "%H:%M");
    let labels = [label(0), label(activity.buckets / 2), clock(activity.now, "%H:%M UTC")];
    chart(&bars, &format!("per {}", step_in_words(activity)), labels)
}

fn step_in_words(activity: &Activity) -> String {
    if activity.step.as_secs() == 60 { "minute".to_owned() } else { roughly(activity.step) }
}

/// A chart with its scale, and `labels` for its left end, its middle and its right end.
pub(super) fn chart(bars: &[Bar], unit: &str, labels: [String; 3]) -> Markup {
    let highest = bars.iter().map(Bar::total).max().unwrap_or(0);
    let top = round_up(highest);
    html! {
        figure .chart {
            figcaption { (grouped(top)) " " (unit) }
            (drawing(bars, top, &format!("A bar chart. Its highest bar is {} {unit}.", grouped(highest))))
            .axis { @for label in labels { span { (label) } } }
        }
    }
}

/// A small chart of one key's refusals, for a row of a table.
pub(super) fn sparkline(series: &[u64]) -> Markup {
    let sums = series.rchunks(series.len().div_ceil(32).max(1)).rev();
    let sums = sums.map(|counts| counts.iter().copied().fold(0, u64::saturating_add));
    let bars = Vec::from_iter(
        sums.map(|sum| Bar { parts: vec![("refused", sum)], title: format!("{} refused", grouped(sum)) }),
    );
    let highest = bars.iter().map(Bar::total).max().unwrap_or(0);
    html! { .sparkline { (drawing(&bars, highest.max(1), "The key's refusals over time")) } }
}

fn drawing(bars: &[Bar], top: u64, description: &str) -> Markup {
    html! {
        svg viewBox={ "0 0 " (bars.len().max(1)) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label=(description) {
            @for (index, bar) in bars.iter().enumerate().filter(|(_, bar)| bar.total() > 0) {
                g {
                    title { (bar.title) }
                    @for (class, y, height) in bar.rectangles(top) {
                        rect class=(class) x={ (index) ".12" } width="0.76" y=(format!("{y:.1}")) height=(format!("{height:.1}")) {}
                    }
                }
            }
        }
    }
}

impl Bar {
    fn total(&self) -> u64 {
        self.parts.iter().map(|(_, value)| *value).fold(0, u64::saturating_add)
    }

    /// Each part's class, top and height, on a scale that ends at `top`.
    fn rectangles(&self, top: u64) -> Vec<(&'static str, f64, f64)> {
        let mut y = HEIGHT;
        let mut rectangles = Vec::new();
        for &(class, value) in self.parts.iter().filter(|(_, value)| *value > 0) {
            let height = (value as f64 / top as f64 * HEIGHT).max(MIN_HEIGHT);
            y -= height;
            rectangles.push((class, y, height));
        }
        rectangles
    }
}

/// The next round number, such as 10, 20, 30, 50 or 100.
fn round_up(number: u64) -> u64 {
    let magnitude = 10_u64.pow(number.max(1).ilog10());
    let mut candidates = [1, 2, 3, 5, 10].into_iter().map(|factor: u64| factor.saturating_mul(magnitude));
    candidates.find(|round| *round >= number).unwrap_or(number).max(5)
}
