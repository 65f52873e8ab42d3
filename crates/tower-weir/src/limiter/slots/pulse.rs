//! The times in which one Redis server's shares could not be renewed.
//!
//! A share expires by Redis's clock, and that runs on through an outage and can step. So each instance reads the clock several
//! times a second. Whatever it gains between two readings, beyond the usual, is a gap and does not count against any share.
//!
//! This does no I/O and reads no clock. `now` is milliseconds of a steady one.

use std::collections::VecDeque;

pub(super) const BEAT_MS: u64 = 250;
/// No more than this counts from one beat to the next.
const LATE_MS: u64 = 400;
/// A clock that gains less has only been read a little late.
const LEAST_GAP_MS: u64 = 100;
const MOST_GAPS: usize = 64;

#[derive(Default)]
pub(super) struct Pulse {
    last: Option<Beat>,
    /// Whether the first try to read the clock failed, so that a gap began at an unknown time.
    began_in_a_gap: bool,
    /// Each gap's end in live time, and its length. The latest is last.
    gaps: VecDeque<(u64, u64)>,
    /// Since when the server has been answering acquires while no beat came.
    unheard_since: Option<u64>,
}

#[derive(Clone, Copy)]
struct Beat {
    at: u64,
    redis_time: u64,
    /// A clock that stands still in a gap.
    live_time: u64,
}

impl Pulse {
    /// Takes in a reading of Redis's clock, and says whether it ends a gap.
    pub(super) fn beat(&mut self, redis_time: u64, now: u64) -> bool {
        let (live_time, gap) = match self.last {
            Some(last) => {
                let live = last.live_since(now);
                (last.live_time + live, redis_time.saturating_sub(last.redis_time + live))
            }
            None => (0, if self.began_in_a_gap { redis_time } else { 0 }),
        };
        (self.last, self.unheard_since) = (Some(Beat { at: now, redis_time, live_time }), None);
        if gap >= LEAST_GAP_MS {
            if self.gaps.len() == MOST_GAPS {
                self.gaps.pop_front();
            }
            self.gaps.push_back((live_time, gap));
        }
        gap >= LEAST_GAP_MS
    }

    pub(super) fn missed(&mut self) {
        self.began_in_a_gap |= self.last.is_none();
    }

    /// The server has refused an acquire. If its clock cannot be read all the same, that is no outage.
    pub(super) fn refused(&mut self, now: u64) {
        if self.last.is_none_or(|last| now > last.at + LATE_MS) {
            self.unheard_since.get_or_insert(now);
        }
    }

    /// The time of Redis's clock by which a share with this `timeout` must have expired to be dead. `None` is the present.
    pub(super) fn horizon(&self, timeout: u64, now: u64) -> Option<u64> {
        // A gap's end is seen up to a beat late, and a dead instance's slots must be free within the timeout all the same.
        let grace = timeout - timeout / 4;
        if self.unheard_since.is_some_and(|since| now >= since + grace) {
            return None;
        }
        let Some(last) = self.last else { return self.began_in_a_gap.then_some(0) };
        let live = last.live_since(now);
        let recent = self.gaps.iter().rev().take_while(|(end, _)| last.live_time + live < end + grace);
        let gaps: u64 = recent.map(|(_, gap)| gap).sum();
        // The start of a gap counts as live time, and that may be more than a short timeout had left.
        let margin = if gaps > 0 || live == LATE_MS { LATE_MS.saturating_sub(timeout / 3) } else { 0 };
        Some((last.redis_time + live).saturating_sub(gaps + margin))
    }
}

impl Beat {
    fn live_since(self, now: u64) -> u64 {
        now.saturating_sub(self.at).min(LATE_MS)
    }
}
