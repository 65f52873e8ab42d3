//! Asks again for slots that Redis has refused.
//!
//! A client gets its response before Redis hears that the slot is free. Its next request may come to an instance that is nearer
//! to Redis, and must not be refused for that.

use std::time::Duration;

use tokio::time::Instant;

/// The last answer comes by about then, so that a client that is over its limit is told within 100 ms.
const BUDGET: Duration = Duration::from_millis(70);
const LEAST_PAUSE: Duration = Duration::from_millis(3);

pub(super) struct SecondLook {
    start: Instant,
    /// When the next or the latest try is made.
    pub(super) try_at: Instant,
    pub(super) is_last: bool,
}

impl SecondLook {
    pub(super) fn new(now: Instant) -> Self {
        Self { start: now, try_at: now, is_last: false }
    }

    /// Plans another try, as the latest has been refused `now`.
    pub(super) fn plan(&mut self, now: Instant) {
        let (elapsed, round_trip) = (now - self.start, now.saturating_duration_since(self.try_at));
        let spare = BUDGET.saturating_sub(elapsed + round_trip);
        let pause = (2 * elapsed).max(LEAST_PAUSE).min(spare);
        (self.try_at, self.is_last) = (now + pause, pause + round_trip >= spare);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_try_comes_after_a_distant_release_and_is_answered_within_100_ms() {
        for round_trip in (0..=45).map(Duration::from_millis) {
            let start = Instant::now();
            let (mut look, mut tries) = (SecondLook::new(start), 1);
            while !look.is_last {
                look.plan(look.try_at + round_trip);
                tries += 1;
            }
            let last = look.try_at - start;
            assert!(last >= Duration::from_millis(30), "{round_trip:?}");
            assert!(last + round_trip < Duration::from_millis(100) && tries <= 5, "{round_trip:?}");
        }
    }
}
