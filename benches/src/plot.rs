//! The charts in docs/images.

use tower_weir::{Key, Limit, Limiter, ManualClock};
use weir_tests::{ALGORITHMS, ms, quota};

use crate::{
    load::grouped,
    svg::{BLUE, GREY, ORANGE, Svg},
};

const BOLD: &str = r#"font-weight="bold""#;
const RIGHT: &str = r#"text-anchor="end""#;

/// Each contest has its title, and the name and the decisions a second of each contender.
pub fn throughput(contests: &[(&str, [(&str, f64); 2])]) {
    let rates = contests.iter().flat_map(|(_, results)| results).map(|(_, rate)| *rate);
    let most = rates.fold(0.0, f64::max);
    let (mut svg, mut y) = (Svg::default(), 0.0);
    for (title, results) in contests {
        y += 30.0;
        svg.text(10.0, y, BOLD, &format!("{title}: decisions a second, 256 callers"));
        for (name, rate) in results {
            y += 21.0;
            let width = 460.0 * rate / most;
            svg.text(170.0, y, RIGHT, name);
            svg.bar([180.0, y - 12.0, width, 16.0], if name.starts_with("Weir") { BLUE } else { GREY });
            svg.text(186.0 + width, y, "", &grouped(*rate));
        }
    }
    svg.save("throughput.svg", 730.0, y + 16.0);
}

/// Requests in each second: a trickle, a burst across a window's edge, a pause, then twice the rate.
fn offered(second: u64) -> u64 {
    match second {
        0..50 => u64::from(second.is_multiple_of(10)),
        55..65 => 20,
        130..270 => 2,
        _ => 0,
    }
}

pub async fn algorithms() {
    const SECONDS: u64 = 330;
    let x = |second: usize| 20.0 + 2.1 * second as f64;
    let mut svg = Svg::default();
    svg.text(20.0, 22.0, "", "60 a minute. Grey: requests sent in each second. Blue: requests passed on.");
    for (row, algorithm) in (0..).zip(ALGORITHMS) {
        let clock = ManualClock::default();
        let (limiter, limit) = (
            Limiter::builder().clock(clock.clone()).in_memory(),
            Limit::new("plot", quota(algorithm, 60, 60_000)),
        );
        let mut passed = [0_u32; 2 * SECONDS as usize];
        for (second, n) in (0..SECONDS).flat_map(|second| (0..offered(second)).map(move |n| (second, n))) {
            clock.set(ms(second * 1000 + n * 1000 / offered(second)));
            if let Ok(allowed) = limiter.check(&limit, &Key::global()).await {
                passed[(clock.now() + allowed.delay()).as_secs() as usize] += 1;
            }
        }
        let floor = 130.0 + 100.0 * f64::from(row);
        let busiest = passed.windows(60).map(|minute| minute.iter().sum::<u32>()).max().unwrap_or(0);
        svg.text(x(75), floor - 50.0, BOLD, &format!("{algorithm}: {busiest} in its busiest minute"));
        svg.bar([x(0), floor, x(SECONDS as usize) - x(0), 1.0], GREY);
        for (second, passed) in passed.into_iter().enumerate().take(SECONDS as usize) {
            for (count, colour) in [(offered(second as u64) as f64, GREY), (passed.into(), BLUE)] {
                if count > 0.0 {
                    svg.bar([x(second), floor - 4.0 * count, 2.1, 4.0 * count], colour);
                }
            }
        }
    }
    for minute in 0..=5 {
        svg.text(x(60 * minute), 648.0, r#"text-anchor="middle""#, &format!("{minute} min"));
    }
    svg.save("algorithms.svg", 730.0, 660.0);
}

/// Each run has, for each of three tenants, the units that it asked for and got in each second.
pub fn shares(runs: [Vec<Vec<[u64; 2]>>; 2]) {
    let tenants =
        [("a flood of 4,000", GREY), ("wants 40, from 5 s", BLUE), ("wants 400, from 10 s", ORANGE)];
    let mut svg = Svg::default();
    svg.text(20.0, 22.0, "", "A limit of 200 a second. Requests admitted in each second, after the first:");
    for (place, (name, colour)) in (0..).zip(tenants) {
        svg.bar([20.0 + 190.0 * f64::from(place), 34.0, 12.0, 12.0], colour);
        svg.text(38.0 + 190.0 * f64::from(place), 45.0, "", name);
    }
    for (left, title, run) in [(50.0, "Without fair_by", &runs[0]), (400.0, "With fair_by", &runs[1])] {
        svg.text(left, 78.0, BOLD, title);
        for second in 1..run[0].len() {
            let (x, mut top) = (left + 21.0 * (second - 1) as f64, 300.0);
            for (counts, (_, colour)) in run.iter().zip(tenants).rev() {
                let height = 0.9 * counts[second][1] as f64;
                top -= height;
                svg.bar([x, top, 19.0, height], colour);
            }
            if second % 5 == 0 {
                svg.text(x, 318.0, "", &format!("{second} s"));
            }
        }
    }
    for units in [0, 100, 200] {
        svg.text(42.0, 304.0 - 0.9 * f64::from(units), RIGHT, &units.to_string());
    }
    svg.save("fair.svg", 730.0, 330.0);
}
