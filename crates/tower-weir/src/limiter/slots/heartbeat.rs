//! Finds the times in which no instance could renew its slots in Redis.
//!
//! A holding expires by Redis's clock, which runs on through an outage and can step. So each instance reads the clock of each
//! primary several times a second. Whatever the clock gains between two readings, beyond the usual, is a gap. Gaps do not count
//! toward the timeout of any holding.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{MissedTickBehavior, interval},
};

use crate::{
    limiter::remote::Remote,
    model::Key,
    store::redis::{Periodic, Primary},
};

pub(super) struct Watch {
    remote: Arc<Remote>,
    /// By a key that the primary holds, so that its successor in a failover has the same.
    pulses: Mutex<HashMap<Key, Heartbeat>>,
    /// Rings when a gap has ended.
    pub(super) gap: Notify,
    task: Periodic,
}

impl Watch {
    /// It runs before any slots are asked for, as the first acquire may come just after an outage.
    pub(super) fn start(remote: Arc<Remote>) -> Arc<Self> {
        let (pulses, gap, task) = Default::default();
        let watch = Arc::new(Self { remote, pulses, gap, task });
        watch.keep_running();
        watch
    }

    pub(super) fn keep_running(self: &Arc<Self>) {
        // A test that moves a manual clock means that time to have passed.
        if self.remote.clock.manual_ms().is_none() {
            self.task.ensure(&self.remote.store, || run(Arc::downgrade(self)));
        }
    }

    /// Runs `ask` on the heartbeat of the primary that holds `key`, if that primary has one yet.
    pub(super) fn heartbeat_of<T>(&self, key: &Key, ask: impl FnOnce(&mut Heartbeat) -> T) -> Option<T> {
        let name = self.remote.store.known_primary_for(key)?.key();
        self.pulses.lock().get_mut(&name).map(ask)
    }

    /// Gives back the primary's name.
    async fn beat(self: Arc<Self>, primary: Primary) -> String {
        let Remote { store, clock, .. } = &*self.remote;
        let time = primary.time_ms(store.prefix(), clock).await;
        let mut pulses = self.pulses.lock();
        let heartbeat = pulses.entry(primary.key()).or_default();
        match time {
            Ok(time) if heartbeat.beat(time, clock.steady_ms()) => self.gap.notify_one(),
            Ok(_) => {}
            Err(_) => heartbeat.missed(),
        }
        primary.name().to_owned()
    }
}

/// Runs until the limiter is gone. A primary that hangs holds up no other.
async fn run(watch: Weak<Watch>) {
    let mut ticks = interval(Duration::from_millis(BEAT_MS));
    let mut beats = FuturesUnordered::new();
    let mut asked = Vec::<String>::new();
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(answered) = beats.next() => asked.retain(|name| *name != answered),
            _ = ticks.tick() => {
                let Some(watch) = watch.upgrade() else { return };
                for primary in watch.remote.store.primaries() {
                    if !asked.iter().any(|name| name == primary.name()) {
                        asked.push(primary.name().to_owned());
                        beats.push(watch.clone().beat(primary));
                    }
                }
            }
        }
    }
}

pub(super) const BEAT_MS: u64 = 250;
/// No more than this counts from one beat to the next.
const LATE_MS: u64 = 400;
/// A clock that gains less has only been read a little late.
const MIN_GAP_MS: u64 = 100;
const MAX_GAPS: usize = 64;

#[derive(Default)]
pub(super) struct Heartbeat {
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

impl Heartbeat {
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
        if gap >= MIN_GAP_MS {
            if self.gaps.len() == MAX_GAPS {
                self.gaps.pop_front();
            }
            self.gaps.push_back((live_time, gap));
        }
        gap >= MIN_GAP_MS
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

    /// The time of Redis's clock by which a holding with this `timeout` must have expired to be dead. `None` is the
    /// present.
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
