//! When a batch that is not full is worth sending, and how large it may be.
//!
//! With no call in flight, any job goes at once. Otherwise jobs wait for others, because a larger batch
//! costs Redis less for each of them. How long that pays depends on how far away Redis is.
//!
//! A near Redis spends the round trip working. If all callers were in one batch, it and this process would take turns, and each
//! would idle meanwhile. So they go in parts: Redis works on one while the next is on its way and we serve the last.

use std::time::Duration;

/// A Redis that has answered this quickly is near.
const NEAR: Duration = Duration::from_millis(1);
const PARTS: usize = 3;
/// A call costs Redis as much as about five jobs, so smaller parts do not pay.
const LEAST_PART: usize = 16;

#[derive(Default)]
pub(super) struct Pacing {
    is_near: bool,
    /// How many jobs were recently queued or in flight at once.
    jobs: usize,
}

impl Pacing {
    /// A call is answered, while so many `jobs` were under way, its own included.
    pub(super) fn record(&mut self, round_trip: Duration, jobs: usize) {
        self.is_near |= round_trip < NEAR;
        self.jobs = jobs.max(self.jobs - self.jobs.div_ceil(8));
    }

    /// So many `jobs` are under way now. A sudden burst then goes in large parts before any of it is answered.
    pub(super) fn note_jobs(&mut self, jobs: usize) {
        self.jobs = self.jobs.max(jobs);
    }

    /// How many queued jobs are enough, when so many are `in_flight`. A distant Redis is mostly idle.
    pub(super) fn min_batch(&self, in_flight: usize) -> usize {
        if self.is_near { in_flight.min(self.part()) } else { in_flight / 4 }
    }

    /// How many of the `queued` jobs go in the next batch. They are divided evenly, so that no small rest is left.
    pub(super) fn max_batch(&self, queued: usize) -> usize {
        if self.is_near { queued.div_ceil((queued / self.part()).max(1)) } else { queued }
    }

    /// The longest that a job waits for others. A near Redis usually answers well before this, and the
    /// queue goes then.
    pub(super) fn max_wait(&self) -> Duration {
        Duration::from_millis(if self.is_near { 10 } else { 1 })
    }

    fn part(&self) -> usize {
        (self.jobs / PARTS).max(LEAST_PART)
    }
}
