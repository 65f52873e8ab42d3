/// Fewer requests than this in a sample make a quiet key.
const BUSY: u64 = 4;

/// Recent demand on one counter, in two consecutive samples.
pub(super) struct Demand {
    length: u64,
    starts: u64,
    current: Sample,
    previous: Sample,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    requests: u64,
    units: u64,
}

impl Demand {
    pub(super) fn new(now: u64, length: u64) -> Self {
        Self { length, starts: now, current: Sample::default(), previous: Sample::default() }
    }

    pub(super) fn count(&mut self, now: u64, units: u64) {
        if self.is_over(now) {
            *self = Self::new(now, self.length);
        } else if now >= self.starts + self.length {
            self.starts += self.length;
            self.previous = std::mem::take(&mut self.current);
        }
        self.current.requests += 1;
        self.current.units = self.current.units.saturating_add(units);
    }

    /// The units asked for in one sample's time, unless the key is quiet.
    pub(super) fn if_busy(&self) -> Option<u64> {
        let busy = [self.current, self.previous].into_iter().filter(|sample| sample.requests >= BUSY);
        busy.map(|sample| sample.units).max()
    }

    pub(super) fn is_over(&self, now: u64) -> bool {
        !(self.starts..self.starts + 2 * self.length).contains(&now)
    }
}
