//! The periods of one customer's invoices, which must not move when the customer's billing day changes.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use tower_weir::Quota;

/// A subscription that is renewed by its dates adds one each month, so this covers the history that Redis keeps.
const MAX_CYCLES: usize = 16;

/// A period ends at each boundary of the cycle that was in force at that time. So the periods have no gaps and do not overlap.
/// The period in which the billing day changes runs from the last old boundary to the first new one.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Periods {
    /// Each quota whose boundaries differ from those of the one before, with the time when it came into force.
    cycles: Vec<(SystemTime, Quota)>,
}

impl Periods {
    /// The periods of a customer who has always had this `quota`.
    pub(crate) fn of(quota: Quota) -> Self {
        Self { cycles: vec![(SystemTime::UNIX_EPOCH, quota)] }
    }

    /// Whether the latest cycle has the `quota`'s boundaries at this `time`.
    pub(crate) fn follows(&self, quota: Quota, time: SystemTime) -> bool {
        self.cycles.last().is_some_and(|(_, latest)| latest.window_at(time) == quota.window_at(time))
    }

    /// Notes that the `quota` is in force from this `time` on.
    pub(super) fn change_to(&mut self, quota: Quota, time: SystemTime) {
        if !self.follows(quota, time) {
            self.cycles.push((time, quota));
            self.cycles.drain(..self.cycles.len().saturating_sub(MAX_CYCLES));
        }
    }

    /// The period that holds this `time`.
    pub(crate) fn at(&self, time: SystemTime) -> Option<Range<SystemTime>> {
        let cycle = self.cycles.iter().rposition(|(since, _)| *since <= time).unwrap_or(0);
        Some(self.start(cycle, time)?..self.end(cycle, time)?)
    }

    /// The period that holds the moment before this `time`.
    pub(crate) fn before(&self, time: SystemTime) -> Option<Range<SystemTime>> {
        self.at(time.checked_sub(Duration::from_millis(1))?)
    }

    fn start(&self, cycle: usize, time: SystemTime) -> Option<SystemTime> {
        let (since, quota) = self.cycles.get(cycle)?;
        let start = quota.window_at(time)?.start;
        if cycle > 0 && start <= *since { self.start(cycle - 1, *since) } else { Some(start) }
    }

    fn end(&self, cycle: usize, time: SystemTime) -> Option<SystemTime> {
        let (_, quota) = self.cycles.get(cycle)?;
        let end = quota.window_at(time)?.end;
        match self.cycles.get(cycle + 1) {
            Some((next_since, _)) if end > *next_since => self.end(cycle + 1, *next_since),
            _ => Some(end),
        }
    }

    /// A line for each cycle: its time, a space, and its quota.
    pub(super) fn to_lines(&self) -> impl Iterator<Item = String> {
        self.cycles
            .iter()
            .map(|(since, quota)| format!("{} {quota}", humantime::format_rfc3339_millis(*since)))
    }

    pub(super) fn from_lines<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let read = |line: &str| {
            let (since, quota) = line.split_once(' ')?;
            Some((humantime::parse_rfc3339(since).ok()?, quota.parse().ok()?))
        };
        Self { cycles: lines.filter_map(read).take(MAX_CYCLES).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(date: &str) -> SystemTime {
        humantime::parse_rfc3339(&format!("2026-{date}T00:00:00Z")).unwrap()
    }

    #[test]
    fn a_new_billing_day_moves_no_period_that_has_ended_and_leaves_no_gap() {
        let mut periods = Periods::default();
        let changes = [
            ("01-20", "100/month starts 15"),
            ("02-20", "900/month starts 15 credits 5"),
            ("03-20", "0/month"),
            ("03-25", "100/month starts 10"),
            ("05-10", "100/day in UTC"),
            ("05-12", "100/month"),
        ];
        for (date, rate) in changes {
            periods.change_to(rate.parse().unwrap(), day(date));
        }
        let lines = Vec::from_iter(periods.to_lines());
        assert_eq!(lines.len(), 5);
        let periods = Periods::from_lines(lines.iter().map(String::as_str));

        let edges =
            ["01-15", "02-15", "03-15", "04-10", "05-10", "05-11", "05-12", "06-01", "07-01"].map(day);
        for period in edges.windows(2).map(|pair| pair[0]..pair[1]) {
            let mut time = period.start;
            while time < period.end {
                assert_eq!(periods.at(time), Some(period.clone()));
                time += Duration::from_secs(12 * 3600);
            }
            assert_eq!(periods.before(period.end), Some(period));
        }
    }
}
