use std::collections::VecDeque;

/// With more distinct times than this in a period, neighbours are merged, so that memory does not grow with traffic.
const STEPS: u64 = 64;

/// The most that one key has asked for within any one period.
#[derive(Default)]
pub(super) struct Peak {
    /// The times and units of the last period.
    recent: VecDeque<(u64, u64)>,
    sum: u64,
    pub(super) most: u64,
}

impl Peak {
    pub(super) fn add(&mut self, at: u64, units: u64, period: u64) {
        while let Some(&(_, old)) = self.recent.front().filter(|(time, _)| time + period <= at) {
            self.sum = self.sum.saturating_sub(old);
            self.recent.pop_front();
        }
        let step = if self.recent.len() as u64 >= STEPS { period / STEPS } else { 0 };
        match self.recent.back_mut() {
            Some((time, known)) if at - *time <= step => *known = known.saturating_add(units),
            _ => self.recent.push_back((at, units)),
        }
        self.sum = self.sum.saturating_add(units);
        self.most = self.most.max(self.sum);
    }
}
