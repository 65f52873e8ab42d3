//! Finds the times in which no instance could renew its slots in Redis.
//!
//! A holding expires by Redis's clock, which runs on through an outage and can step. So an instance that uses slots reads the
//! clock of each primary several times a second. Whatever the clock gains between two readings, beyond the usual, is a gap.
//! Gaps do not count toward the timeout of any holding.
//!
//! An instance that has not used slots yet only notes which of its polls fail or are slow. Its first acquire may come just
//! after an outage.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{limiter::remote::Remote, model::Key, store::redis::Primary};

pub(crate) struct Heartbeats {
    remote: Arc<Remote>,
    /// By a key that the primary holds, so that its successor in a failover has the same.
    by_primary: Mutex<HashMap<Key, Heartbeat>>,
    has_used_slots: AtomicBool,
    pub(super) gap_ended: Notify,
}

impl Heartbeats {
    pub(super) fn new(remote: Arc<Remote>) -> Self {
        Self {
            remote,
            by_primary: Mutex::default(),
            has_used_slots: AtomicBool::new(false),
            gap_ended: Notify::new(),
        }
    }

    pub(super) fn start(&self) {
        self.has_used_slots.store(true, Relaxed);
    }

    /// An idle instance stops reading the clocks. It forgets its readings, as the pause would look like an outage.
    pub(crate) fn stop(&self) {
        self.has_used_slots.store(false, Relaxed);
        self.by_primary.lock().clear();
    }

    /// Whether each primary's clock must be read every [`BEAT_INTERVAL`].
    pub(crate) fn is_needed(&self) -> bool {
        self.has_used_slots.load(Relaxed) && self.counts_gaps()
    }

    /// Runs `ask` on the heartbeat of the primary that holds `key`, if that primary has one yet.
    pub(super) fn of<T>(&self, key: &Key, ask: impl FnOnce(&mut Heartbeat) -> T) -> Option<T> {
        let name = self.remote.store.known_primary_for(key)?.key();
        self.by_primary.lock().get_mut(&name).map(ask)
    }

    pub(crate) fn note_poll(&self, primary: &Primary) {
        self.update(primary, Heartbeat::polled);
    }

    pub(crate) fn note_failure(&self, primary: &Primary) {
        self.update(primary, |heartbeat, _| heartbeat.missed());
    }

    /// A poll was answered, with Redis's time if it asked for that.
    pub(crate) fn note_reply(&self, primary: &Primary, redis_time: Option<u64>) {
        self.update(primary, |heartbeat, now| {
            if heartbeat.answered(redis_time, now) {
                self.gap_ended.notify_one();
            }
        });
    }

    fn update(&self, primary: &Primary, change: impl FnOnce(&mut Heartbeat, u64)) {
        if self.counts_gaps() {
            change(self.by_primary.lock().entry(primary.key()).or_default(), self.remote.clock.steady_ms());
        }
    }

    /// A test that moves a manual clock means that time to have passed.
    fn counts_gaps(&self) -> bool {
        self.remote.clock.manual_ms().is_none()
    }
}

pub(crate) const BEAT_INTERVAL: Duration = Duration::from_millis(BEAT_MS);
pub(super) const BEAT_MS: u64 = 250;
/// No more than this counts from one beat to the next.
const LATE_MS: u64 = 400;
/// A clock that gains less has only been read a little late.
const MIN_GAP_MS: u64 = 100;
const MAX_GAPS: usize = 64;

#[derive(Default)]
pub(super) struct Heartbeat {
    last: Option<Beat>,
    /// Since when no poll has been answered, and whether one has failed meanwhile.
    waiting_since: Option<u64>,
    has_poll_failed: bool,
    /// When the last gap ended that came before the first beat. Its length on Redis's clock is not known.
    unmeasured_gap_end: Option<u64>,
    /// Each gap's end in live time, and its length. The latest is last.
    gaps: VecDeque<(u64, u64)>,
    /// Since when the server has been answering acquires while no beat came.
    no_beat_since: Option<u64>,
}

#[derive(Clone, Copy)]
struct Beat {
    at: u64,
    redis_time: u64,
    /// A clock that stands still in a gap.
    live_time: u64,
}

impl Heartbeat {
    pub(super) fn polled(&mut self, now: u64) {
        self.waiting_since.get_or_insert(now);
    }

    pub(super) fn missed(&mut self) {
        self.has_poll_failed = true;
    }

    /// Takes in a poll's answer, and says whether it ends a gap.
    pub(super) fn answered(&mut self, redis_time: Option<u64>, now: u64) -> bool {
        let ends_unmeasured_gap = self.is_in_unmeasured_gap(now);
        if ends_unmeasured_gap {
            self.unmeasured_gap_end = Some(now);
        }
        self.waiting_since = None;
        self.has_poll_failed = false;
        redis_time.is_some_and(|redis_time| self.beat(redis_time, now)) || ends_unmeasured_gap
    }

    fn is_in_unmeasured_gap(&self, now: u64) -> bool {
        let is_slow = self.waiting_since.is_some_and(|since| now > since + LATE_MS);
        self.last.is_none() && (self.has_poll_failed || is_slow)
    }

    /// Takes in a reading of Redis's clock, and says whether it ends a gap.
    fn beat(&mut self, redis_time: u64, now: u64) -> bool {
        let (live_time, gap) = match self.last {
            Some(last) => {
                let live = last.live_since(now);
                (last.live_time + live, redis_time.saturating_sub(last.redis_time + live))
            }
            None => (0, 0),
        };
        self.last = Some(Beat { at: now, redis_time, live_time });
        self.no_beat_since = None;
        if gap >= MIN_GAP_MS {
            if self.gaps.len() == MAX_GAPS {
                self.gaps.pop_front();
            }
            self.gaps.push_back((live_time, gap));
        }
        gap >= MIN_GAP_MS
    }

    /// The server has refused an acquire. If its clock cannot be read all the same, that is no outage.
    pub(super) fn refused(&mut self, now: u64) {
        if self.last.is_none_or(|last| now > last.at + LATE_MS) {
            self.no_beat_since.get_or_insert(now);
        }
    }

    /// The time of Redis's clock by which a holding with this `timeout` must have expired to be dead. `None` is the
    /// present.
    pub(super) fn horizon(&self, timeout: u64, now: u64) -> Option<u64> {
        // A gap's end is seen up to a beat late, and a dead instance's slots must be free within the timeout all the same.
        let grace = timeout - timeout / 4;
        if self.no_beat_since.is_some_and(|since| now >= since + grace) {
            return None;
        }
        if self.is_in_unmeasured_gap(now) || self.unmeasured_gap_end.is_some_and(|end| now < end + grace) {
            return Some(0);
        }
        let last = self.last?;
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
