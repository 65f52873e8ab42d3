//! When a batch that is not full is worth sending.
//!
//! With no call in flight, any job goes at once. Otherwise jobs wait for others, because a larger batch
//! costs Redis less for each of them. How long that pays depends on how far away Redis is.

use std::time::Duration;

/// A Redis that has answered this quickly is near.
const NEAR: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pacing {
    is_near: bool,
}

impl Pacing {
    pub(super) fn record(&mut self, round_trip: Duration) {
        self.is_near |= round_trip < NEAR;
    }

    /// How many queued jobs are enough, when so many are `in_flight`. A near Redis spends the round trip
    /// working, so two equal batches keep it and us busy in turn. A distant one is mostly idle.
    pub(super) fn min_batch(&self, in_flight: usize) -> usize {
        if self.is_near { in_flight } else { in_flight / 4 }
    }

    /// The longest that a job waits for others. A near Redis usually answers well before this, and the
    /// queue goes then.
    pub(super) fn max_wait(&self) -> Duration {
        Duration::from_millis(if self.is_near { 10 } else { 1 })
    }
}
