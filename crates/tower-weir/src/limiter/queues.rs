//! The queues of waiters, one for each counter, quota and tenant that has any. Quotas have separate queues, because a
//! waiter under a lower quota on the same counter would hold up those that already fit.
//!
//! Every queue is in order of arrival at the limiter. So waiters that are in several queues cannot block each other.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::{sync::Notify, time::Instant};

use super::resolved::ResolvedCharge;
use crate::model::{Algorithm, Charge, CounterId};

/// When there is room in a pool, so many of its queues ask for it. The others ask in their own time.
const WOKEN_AT_ONCE: usize = 16;

/// Names a queue: the counter, the limit and burst of its quota, and who asks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line(CounterId, u64, u64, CounterId);

impl Line {
    pub(super) fn of(charge: &Charge) -> Self {
        let quota = charge.quota();
        // A waiter's leaky bucket has a queue that depends on its cost.
        let burst = if quota.algorithm() == Algorithm::LeakyBucket { 0 } else { quota.burst() };
        Self(charge.counter, quota.limit(), burst, charge.asker())
    }
}

/// A tenant that has waiters for a pool of slots.
#[derive(Clone)]
pub(super) struct Contender {
    pub(super) charge: Charge,
    /// The part of its next request that counts as held already. It is random, so that on average a tenant can hold a
    /// fraction of a slot.
    pub(super) fraction: f64,
}

impl Contender {
    fn of(charge: &Charge) -> Option<Self> {
        is_for_pool_of_slots(charge).then(|| Self { charge: charge.clone(), fraction: fastrand::f64() })
    }

    fn draw_again(&mut self) {
        self.fraction = fastrand::f64();
    }
}

pub(super) fn is_for_pool_of_slots(charge: &Charge) -> bool {
    charge.tenant.is_some() && charge.quota().is_concurrent()
}

#[derive(Default)]
pub(crate) struct WaitQueues {
    queues: Mutex<BTreeMap<Line, WaitQueue>>,
    arrivals: AtomicU64,
    /// The places that are taken, in all queues.
    taken: AtomicUsize,
}

struct WaitQueue {
    waiters: BTreeMap<u64, Arc<Notify>>,
    /// The sum of their costs.
    units: u64,
    /// How many at the front may ask the store at once.
    width: usize,
    /// When the store last said that there would be room.
    room_at: Instant,
    /// This is set if the queue is a tenant's, for a pool of slots.
    contender: Option<Contender>,
}

impl WaitQueue {
    fn wake_front(&self) {
        self.waiters.values().take(self.width).for_each(|waiter| waiter.notify_one());
    }
}

impl WaitQueues {
    pub(super) fn arrive(&self) -> Waiter<'_> {
        Waiter {
            queues: self,
            number: self.arrivals.fetch_add(1, Relaxed),
            bell: Arc::default(),
            places: SmallVec::new(),
        }
    }

    pub(super) fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    /// How many waiters are in the queue that `charge` belongs in.
    pub(super) fn length(&self, charge: &Charge) -> usize {
        self.queues.lock().get(&Line::of(charge)).map_or(0, |queue| queue.waiters.len())
    }

    /// The soonest that `charge` could be admitted from the back of its queue, if there is a queue.
    pub(super) fn earliest_turn(&self, charge: &Charge) -> Option<Instant> {
        let (room_at, ahead) =
            self.queues.lock().get(&Line::of(charge)).map(|queue| (queue.room_at, queue.units))?;
        let quota = charge.quota();
        let ahead = u128::from(ahead);
        let limit = u128::from(quota.limit().max(1));
        let period = u128::from(quota.period_ms());
        let ms = match quota.algorithm() {
            _ if quota.is_concurrent() => 0,
            algorithm if algorithm.is_bucket() => ahead * period / limit,
            // A window can give back all its units at once.
            _ => (ahead + u128::from(charge.cost)).saturating_sub(1) / limit * period,
        };
        Some(room_at + Duration::from_millis(ms.min(1 << 40) as u64))
    }

    /// The tenants that wait for the same pool of slots as `charge`, its own among them. Too many to compare give none.
    pub(super) fn contenders(&self, charge: &Charge) -> Vec<Contender> {
        let queues = self.queues.lock();
        let lines = queues.range(Line(charge.counter, 0, 0, CounterId::FIRST)..);
        let lines = lines.take_while(|(line, _)| line.0 == charge.counter);
        if lines.clone().nth(WOKEN_AT_ONCE).is_some() {
            return Vec::new();
        }
        lines.filter_map(|(_, queue)| queue.contender.clone()).collect()
    }

    /// Wakes the first waiter in each of the counter's queues, because this instance has just given back `charge`.
    pub(super) fn wake(&self, charge: &Charge) {
        if self.taken() == 0 {
            return;
        }
        let queues = self.queues.lock();
        let lines = queues.range(Line(charge.counter, 0, 0, CounterId::FIRST)..);
        let mut lines: SmallVec<[_; 2]> = lines.take_while(|(line, _)| line.0 == charge.counter).collect();
        if lines.len() > WOKEN_AT_ONCE {
            lines.select_nth_unstable_by_key(WOKEN_AT_ONCE, |(line, queue)| {
                (line.3 != charge.asker(), queue.waiters.keys().next())
            });
        }
        lines.iter().take(WOKEN_AT_ONCE).for_each(|(_, queue)| queue.wake_front());
    }
}

/// Leaves its queues when it is dropped.
pub(super) struct Waiter<'a> {
    queues: &'a WaitQueues,
    number: u64,
    bell: Arc<Notify>,
    /// Each queue that it waits in, with its cost there.
    places: SmallVec<[(Line, u64); 1]>,
}

impl Waiter<'_> {
    pub(super) fn stands_in(&self, charge: &Charge) -> bool {
        self.places.iter().any(|(line, _)| *line == Line::of(charge))
    }

    /// Takes a place, unless it has one. `room_at` is given if the store has just denied the charge.
    pub(super) fn join(&mut self, charge: &Charge, room_at: Option<Instant>) {
        let new = || WaitQueue {
            waiters: BTreeMap::new(),
            units: 0,
            width: 1,
            room_at: Instant::now(),
            contender: Contender::of(charge),
        };
        let mut queues = self.queues.queues.lock();
        let queue = queues.entry(Line::of(charge)).or_insert_with(new);
        if let Some(room_at) = room_at {
            (queue.room_at, queue.width) = (room_at, 1);
        }
        if queue.waiters.insert(self.number, self.bell.clone()).is_none() {
            queue.units = queue.units.wrapping_add(charge.cost);
            self.places.push((Line::of(charge), charge.cost));
            self.queues.taken.fetch_add(1, Relaxed);
        }
    }

    /// Gives up a place, if it has one. With a `width`, so many of the next may ask at once.
    pub(super) fn leave(&mut self, line: Line, width: Option<usize>) {
        let Some(index) = self.places.iter().position(|(known, _)| *known == line) else { return };
        let (_, cost) = self.places.swap_remove(index);
        self.queues.taken.fetch_sub(1, Relaxed);
        let mut queues = self.queues.queues.lock();
        let Some(queue) = queues.get_mut(&line) else { return };
        let was_in_front = self.is_in_front_of(queue);
        queue.waiters.remove(&self.number);
        queue.contender.iter_mut().for_each(Contender::draw_again);
        (queue.units, queue.width) = (queue.units.wrapping_sub(cost), width.unwrap_or(queue.width));
        if queue.waiters.is_empty() {
            queues.remove(&line);
        } else if was_in_front || width.is_some() {
            queue.wake_front();
        }
    }

    /// Leaves the queues that none of the `charges` belongs in any more.
    pub(super) fn keep_to(&mut self, charges: &[ResolvedCharge]) {
        for (line, _) in self.places.clone() {
            if !charges.iter().any(|charge| Line::of(charge) == line) {
                self.leave(line, None);
            }
        }
    }

    pub(super) fn has_its_turn(&self) -> bool {
        self.places.iter().all(|(line, _)| {
            self.queues.queues.lock().get(line).is_none_or(|queue| self.is_in_front_of(queue))
        })
    }

    /// Ends when it may have come to the front, or there may be room.
    pub(super) async fn woken(&self) {
        self.bell.notified().await;
    }

    fn is_in_front_of(&self, queue: &WaitQueue) -> bool {
        queue.waiters.keys().take(queue.width).any(|number| *number == self.number)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        while let Some(&(line, _)) = self.places.last() {
            self.leave(line, None);
        }
    }
}
