//! When a partial batch is worth sending.

use std::time::Duration;

/// With a round trip this short, larger batches save more than waiting for them costs.
const NEAR: Duration = Duration::from_millis(1);
/// Unless Redis has turned this slow, where a second round trip could pass the deadline.
const SLOW: Duration = Duration::from_millis(20);
/// Otherwise a batch goes at this fraction of the requests in flight, and so waits on average that
/// fraction of a round trip.
const FRACTION: usize = 4;

/// What one connection's calls have shown of the way to Redis.
#[derive(Default)]
pub(super) struct Pace {
    has_been_near: bool,
    is_slow: bool,
}

impl Pace {
    pub(super) fn record(&mut self, round_trip: Duration) {
        self.has_been_near |= round_trip < NEAR;
        self.is_slow = round_trip > SLOW;
    }

    /// How many queued requests are enough.
    pub(super) fn company(&self, in_flight: usize) -> usize {
        if self.has_been_near && !self.is_slow { in_flight } else { in_flight / FRACTION }
    }
}
