//! The billing periods' counts that were known when Redis lost data, until they are restored. They are copied here at
//! once, so that new answers cannot overwrite them.

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{counts::Count, last_known::LastKnown};
use crate::{
    algorithm::Balance,
    model::{Charge, CounterId, Key, Limit, Made},
    store::{Detail, Loss, Part, Restoration},
};

#[derive(Default)]
pub(super) struct FrozenCounts {
    state: Mutex<State>,
    /// Requests need not take the lock while this is 0.
    len: AtomicUsize,
}

#[derive(Default)]
struct State {
    counts: BTreeMap<CounterId, Frozen>,
    /// Where the last page ended, so that the counters of a shard that is down do not hold up the others.
    cursor: Option<CounterId>,
}

struct Frozen {
    limit: Limit,
    key: Key,
    count: Count,
    whole_at: u64,
    is_eviction: bool,
    is_in_flight: bool,
}

impl FrozenCounts {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// A count that still waits from an earlier loss stays, as no later answer can have included it.
    pub(super) fn freeze(&self, last_known: &LastKnown, loss: &Loss<'_>) {
        let Loss { whole_at, is_eviction, may_affect } = *loss;
        self.change(|state| {
            last_known.for_each_billing_period(|counter, answers| {
                let count = answers.before_loss(whole_at);
                if count.balance != Balance::default() && may_affect(&answers.key) {
                    let limit = answers.limit.clone();
                    let key = answers.key.clone();
                    let frozen = Frozen { limit, key, count, whole_at, is_eviction, is_in_flight: false };
                    state.counts.entry(counter).or_insert(frozen).is_eviction &= is_eviction;
                }
            });
        });
    }

    /// Marks a count as in flight, and returns the part that restores it. `now` is by the steady clock.
    pub(super) fn take(&self, counter: CounterId, now: u64) -> Option<Part> {
        self.state.lock().counts.get_mut(&counter)?.start(now)
    }

    /// Does the same for up to `max_count` counts.
    pub(super) fn take_page(&self, max_count: usize, now: u64) -> Vec<Part> {
        let mut state = self.state.lock();
        let after_cursor = (state.cursor.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let page = state.counts.range_mut(after_cursor).filter_map(|(_, frozen)| frozen.start(now));
        let page = Vec::from_iter(page.take(max_count));
        state.cursor = page.last().filter(|_| page.len() == max_count).map(|part| part.charge.counter);
        page
    }

    pub(super) fn put_back(&self, counter: CounterId) {
        self.state.lock().counts.entry(counter).and_modify(|frozen| frozen.is_in_flight = false);
    }

    pub(super) fn remove(&self, counter: CounterId) {
        self.change(|state| _ = state.counts.remove(&counter));
    }

    /// Forgets the usage of a key that was reset by the time `before`, but not its spent credits.
    pub(super) fn reset(&self, counter: CounterId, before: u64) {
        if let Some(Frozen { count, .. }) = self.state.lock().counts.get_mut(&counter)
            && count.time.earliest <= before
        {
            count.balance.used = 0;
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.len.store(state.counts.len(), Relaxed);
    }
}

impl Frozen {
    fn start(&mut self, now: u64) -> Option<Part> {
        if std::mem::replace(&mut self.is_in_flight, true) {
            return None;
        }
        let Count { balance, redis_time, time } = self.count;
        let made = Made::at(redis_time);
        let charge = Charge::of(self.limit.clone(), self.key.clone()).cost(balance.used).made(Some(made));
        let restoration = Restoration {
            credits_spent: balance.credits_spent,
            whole_ms_ago: u32::try_from(now.saturating_sub(self.whole_at)).unwrap_or(u32::MAX),
            is_from_before: time.latest <= self.whole_at,
            is_eviction: self.is_eviction,
        };
        Some(Part { charge, detail: Detail::Restoration(restoration) })
    }
}
