//! Picks out the keys that may have reached a threshold. It runs on a request's way, so it does no I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use crate::{
    algorithm::{Balance, Reading},
    model::{Charge, Clock, CounterId, Now, Window},
    observe::LogInterval,
    store::table::{Expiring, Table},
};

const SEEN_BYTES: usize = 16 << 20;
/// A key that finds no room is picked again at its next request.
const MAX_WAITING: usize = 100_000;

pub(crate) struct ThresholdWatch {
    /// The thresholds that this instance has taken up already. This is `None` if the application has no hook.
    seen: Option<Table<Seen>>,
    waiting: Mutex<Waiting>,
    /// The keys and thresholds that are waiting, and those that the announcer has taken but not yet stored.
    pending: AtomicUsize,
    pub(super) has_work: Notify,
    warning: LogInterval,
    clock: Clock,
}

#[derive(Default)]
struct Waiting {
    /// By the counter and the limit's amount, as each plan has thresholds of its own.
    to_read: BTreeMap<(CounterId, u64), Charge>,
    reached: VecDeque<Reached>,
}

pub(super) enum Work {
    /// The key's last reading may be out of date, so it must be read again.
    Read(Charge),
    Announce(Reached),
}

pub(super) struct Reached {
    pub(super) charge: Charge,
    pub(super) percent: u32,
    pub(super) used: u64,
    pub(super) window: Window,
}

/// Each threshold as its window, the limit's amount, and the percentage.
struct Seen(SmallVec<[(Window, u64, u32); 2]>);

impl Expiring for Seen {
    fn is_stale(&self, now: Now) -> bool {
        self.0.iter().all(|(window, ..)| window.end <= now.wall)
    }
}

impl ThresholdWatch {
    pub(super) fn new(has_hook: bool, clock: &Clock) -> Self {
        Self {
            seen: has_hook.then(|| Table::new(SEEN_BYTES, clock)),
            waiting: Mutex::default(),
            pending: AtomicUsize::new(0),
            has_work: Notify::new(),
            warning: LogInterval::new(),
            clock: clock.clone(),
        }
    }

    /// A charge is final, and Redis gave this `reading` for it some time ago.
    #[inline]
    pub(crate) fn note_final(&self, charge: &Charge, reading: &Reading) {
        if !charge.limit.thresholds().is_empty() && !self.new_thresholds(charge, reading, false).is_empty() {
            let to_read = charge.clone().cost(1).made(None);
            self.add(|waiting| {
                waiting
                    .to_read
                    .insert((charge.counter, charge.quota().burst()), Charge { once: None, ..to_read })
                    .is_none()
            });
        }
    }

    /// Takes in a `reading` from after a charge became final.
    pub(super) fn note_usage(&self, charge: &Charge, reading: &Reading) {
        self.take_up(self.new_thresholds(charge, reading, false));
    }

    /// A block is no sign that the quota is used up, and neither is a cost that could never fit.
    pub(super) fn note_refusal(&self, charge: &Charge, reading: &Reading) {
        let quota = charge.quota();
        let balance = Balance { used: reading.used_by(charge), ..Balance::of(reading) };
        let is_used_up = balance.available(&quota) < charge.cost.max(1);
        if !reading.fits() && is_used_up && quota.could_fit(charge.cost) {
            let mut reached = self.new_thresholds(charge, reading, true);
            reached.retain(|one| one.percent == 100);
            self.take_up(reached);
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.pending.load(SeqCst)
    }

    /// The work counts as pending until [`finish`](Self::finish) is called for it.
    pub(super) fn take_work(&self, may_read: bool) -> Option<Work> {
        let mut waiting = self.waiting.lock();
        let reached = waiting.reached.pop_front().map(Work::Announce);
        reached.or_else(|| {
            may_read.then(|| waiting.to_read.pop_first()).flatten().map(|(_, charge)| Work::Read(charge))
        })
    }

    pub(super) fn finish(&self) {
        self.pending.fetch_sub(1, SeqCst);
    }

    fn new_thresholds(&self, charge: &Charge, reading: &Reading, is_refusal: bool) -> Vec<Reached> {
        let quota = charge.quota();
        let amount = quota.burst();
        if amount == 0 || quota.is_concurrent() || quota.is_unlimited() || charge.tenant.is_some() {
            return Vec::new();
        }
        let used = reading.used_by(charge);
        let is_reached = |percent: &u32| {
            is_refusal && *percent == 100
                || u128::from(used) * 100 >= u128::from(amount) * u128::from(*percent)
        };
        let mut percents = charge.limit.thresholds().iter().copied().filter(is_reached).peekable();
        if percents.peek().is_none() {
            return Vec::new();
        }
        let Some(seen) = &self.seen else {
            if self.warning.is_due() {
                let problem =
                    "a key has reached a threshold, and nobody is told; call `LimiterBuilder::on_threshold`";
                tracing::warn!(limit = charge.limit.name(), key = %charge.key, "{problem}");
            }
            return Vec::new();
        };
        // A billing period's reading has the store's time.
        let window =
            quota.window(if quota.is_billing_period() { reading.refund_tag } else { self.clock.wall_ms() });
        let shard = seen.lock(charge.counter);
        let seen = shard.peek(charge.counter).map_or(&[][..], |seen| &seen.0);
        let is_new = |percent: &u32| {
            !seen.iter().any(|one| (one.0.start, one.1, one.2) == (window.start, amount, *percent))
        };
        percents
            .filter(is_new)
            .map(|percent| Reached { charge: charge.clone(), percent, used, window })
            .collect()
    }

    fn take_up(&self, reached: Vec<Reached>) {
        let Some(seen) = &self.seen else { return };
        for one in reached {
            let counter = one.charge.counter;
            let entry = (one.window, one.charge.quota().burst(), one.percent);
            let mut shard = seen.lock(counter);
            let mut known = shard.peek(counter).map(|seen| seen.0.clone()).unwrap_or_default();
            // Another thread may have taken it up meanwhile.
            if known.contains(&entry) {
                continue;
            }
            known.retain(|(window, ..)| window.end > entry.0.start);
            known.push(entry);
            let has_room = self.add(|waiting| {
                waiting.reached.push_back(one);
                true
            });
            if has_room {
                shard.put(counter, Seen(known));
            }
        }
    }

    /// Returns whether there was room. `insert` says whether it has added anything.
    fn add(&self, insert: impl FnOnce(&mut Waiting) -> bool) -> bool {
        let mut waiting = self.waiting.lock();
        let has_room = self.pending() < MAX_WAITING;
        if has_room && insert(&mut waiting) {
            self.pending.fetch_add(1, SeqCst);
            self.has_work.notify_one();
        }
        has_room
    }
}
