//! What Redis last said of each counter. The local policy starts from it, and a flood is denied by it without a call.

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::counts::{Answers, Count, CountSource};
use crate::{
    algorithm::{Balance, Reading},
    model::{Bounds, Charge, Clock, CounterId, Interner, Now, Window},
    store::{
        AnswerTime,
        table::{Expiring, Horizon, Table},
    },
};

/// How far this machine's clock is expected to be from Redis's at most.
const MAX_SKEW_MS: u64 = 60_000;
/// A denial is repeated for at most this long, so a reset or a refund on another instance is soon seen.
const REPEAT_MS: u64 = 100;
/// At this age one request asks Redis again while the rest are still answered here. Otherwise a whole flood would reach
/// Redis each time that the repetition ends.
const RENEW_MS: u64 = 70;
/// After a slot retry fails, that key is not retried for this long, so a flood causes no extra Redis calls. It is under
/// a second, so a client that obeys `Retry-After` gets a retry again.
const NO_SLOT_RETRY_MS: u64 = 900;

pub(crate) struct LastKnown {
    table: Table<Entry>,
    /// Usually no denial is being repeated, and then requests skip the table.
    repeats: Horizon,
    limits: Mutex<Interner>,
    clock: Clock,
}

#[derive(Default)]
struct Entry {
    state: State,
    repeat: Option<Box<Repeat>>,
    /// For a billing period, what it takes to restore the count.
    answers: Option<Box<Answers>>,
}

#[derive(Default)]
enum State {
    #[default]
    Unknown,
    /// A long window's usage. The time is by the wall clock, and the others' are by the steady clock.
    Usage { usage: Usage, until: u64 },
    /// Any other remembered rate's usage, until the reset time that came with it. An earlier denial can outlast that.
    Rate { used: u64, until: u64, denial: Option<Box<Denial>> },
    /// Any rate's denial, except for a long window's.
    Denial(Denial),
    /// Slots that were still refused at their last retry.
    SlotsRefused { until: u64 },
}

#[derive(Clone, Copy)]
struct Denial {
    cost: u64,
    remaining: u64,
    until: u64,
    /// The quota's limit and burst show whether the plan has changed since.
    limit: u64,
    burst: u64,
    is_over_share: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) in_redis: Balance,
    /// When the window of these counts began.
    pub(super) since: u64,
    /// The units that this instance has admitted since then and will never send, because Redis may have them already
    /// or the backlog was full.
    pub(super) unsent: u64,
    /// Whether Redis has told of the key at all.
    is_from_redis: bool,
}

/// The counter's part in a request that Redis has just denied. An equal request gets the same answer.
struct Repeat {
    cost: u64,
    weight: u32,
    bounds: Bounds,
    reading: Reading,
    answered_at: u64,
    until: u64,
    renew_at: u64,
}

/// How many of a request's charges must be remembered for it to be denied without a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    All,
    Any,
}

impl Expiring for Entry {
    fn is_stale(&self, now: Now) -> bool {
        let is_state_stale = match self.state {
            State::Unknown => true,
            State::Usage { usage, until } => now.wall >= until && usage.in_redis.credits_spent == 0,
            State::Rate { until, .. }
            | State::Denial(Denial { until, .. })
            | State::SlotsRefused { until } => now.steady >= until,
        };
        let is_denied = self.state.denial().is_some_and(|denial| now.steady < denial.until);
        is_state_stale
            && !is_denied
            && !self.repeat.as_ref().is_some_and(|repeat| repeat.holds_at(now.steady))
    }

    fn heap_size(&self) -> usize {
        let denial = match &self.state {
            State::Rate { denial, .. } => denial.as_deref().map_or(0, size_of_val),
            _ => 0,
        };
        denial
            + self.repeat.as_deref().map_or(0, size_of_val)
            + self.answers.as_deref().map_or(0, Answers::heap_size)
    }
}

impl State {
    fn usage(in_redis: Balance, window: Window) -> Self {
        let usage = Usage { in_redis, since: window.start, unsent: 0, is_from_redis: true };
        Self::Usage { usage, until: window.end }
    }

    fn denial(&self) -> Option<Denial> {
        match self {
            Self::Denial(denial) => Some(*denial),
            Self::Rate { denial, .. } => denial.as_deref().copied(),
            Self::Unknown | Self::Usage { .. } | Self::SlotsRefused { .. } => None,
        }
    }
}

impl Entry {
    /// A billing period's entry is used even after its window has ended, because its spent credits still apply.
    fn usage(&self, charge: &Charge, now: u64) -> Usage {
        match self.state {
            State::Usage { usage, until } if now < until || charge.quota().is_billing_period() => usage,
            _ => Usage::default(),
        }
    }
}

impl Repeat {
    fn holds_at(&self, now: u64) -> bool {
        (self.answered_at..self.until).contains(&now)
    }

    fn is_for(&self, charge: &Charge) -> bool {
        self.cost == charge.cost && self.weight == charge.weight() && self.bounds == charge.limit.bounds()
    }
}

impl LastKnown {
    pub(super) fn new(bytes: usize, clock: &Clock) -> Self {
        Self {
            table: Table::new(bytes, clock),
            repeats: Horizon::default(),
            limits: Mutex::default(),
            clock: clock.clone(),
        }
    }

    /// Takes in an answer for a fixed window of an hour or more.
    pub(super) fn set_window_usage(&self, charge: &Charge, reading: &Reading, used: u64) {
        if used == 0 {
            return self.forget(charge.counter);
        }
        let now = self.clock.wall_ms();
        // Near a boundary, Redis's clock and ours can be in different windows, and the count is of Redis's.
        let time_in_window = if reading.blocked == 0 {
            (now + reading.reset).saturating_sub(charge.quota().period_ms() / 2)
        } else {
            // Under a block the reset time does not show which window the count belongs to. The earlier window is the
            // safe guess, because a count from it must never be held against the client for the whole of the next
            // one.
            now.saturating_sub(MAX_SKEW_MS)
        };
        let state = State::usage(Balance { used, credits_spent: 0 }, charge.quota().window(time_in_window));
        self.table.put_soon(charge.counter, Entry { state, ..Entry::default() });
    }

    /// Takes in an answer for a billing period. One that was read from a receipt is ignored if a later call has been
    /// answered.
    pub(super) fn set_billing_usage(&self, charge: &Charge, count: Count, source: CountSource) {
        let window = charge.quota().window(count.redis_time);
        let state = || State::usage(count.balance, window);
        let intern = || self.limits.lock().intern(&charge.limit);
        let mut shard = self.table.lock(charge.counter);
        let known = shard.update(charge.counter, |entry| {
            let answers =
                entry.answers.get_or_insert_with(|| Box::new(Answers::new(intern(), &charge.key, count)));
            if answers.add(count, window, source) {
                answers.set_limit(&charge.limit, intern);
                entry.state = state();
                entry.repeat = None;
            }
        });
        if known.is_none() && count.balance != Balance::default() {
            let answers = Some(Box::new(Answers::new(intern(), &charge.key, count)));
            shard.insert(charge.counter, Entry { state: state(), repeat: None, answers });
        }
    }

    /// Forgets the usage of a key that was reset by the time `before`, but not its spent credits. For a billing period,
    /// it returns a charge with which to read the key again.
    pub(super) fn clear_usage(&self, counter: CounterId, before: u64) -> Option<Charge> {
        let mut shard = self.table.lock(counter);
        let charge = shard.update(counter, |entry| {
            let answers = entry.answers.as_mut()?;
            if let State::Usage { usage, .. } = &mut entry.state
                && answers.reset(before)
            {
                usage.in_redis.used = 0;
                usage.unsent = 0;
            }
            entry.repeat = None;
            Some(answers.charge())
        })?;
        if charge.is_none() {
            shard.remove(counter);
        }
        charge
    }

    /// Calls `visit` for every billing period that is known.
    pub(super) fn for_each_billing_period(&self, mut visit: impl FnMut(CounterId, &Answers)) {
        for index in 0..self.table.shard_count() {
            for (counter, entry) in self.table.lock_shard(index).iter() {
                entry.answers.as_deref().inspect(|answers| visit(counter, answers));
            }
        }
    }

    /// Whether Redis has told of the key's usage.
    pub(super) fn knows(&self, charge: &Charge) -> bool {
        self.table.lock(charge.asker()).peek(charge.asker()).is_some_and(|entry| match entry.state {
            State::Usage { usage, .. } => usage.is_from_redis,
            State::Rate { .. } | State::Denial(_) => true,
            State::Unknown | State::SlotsRefused { .. } => false,
        })
    }

    /// Takes in an answer for a rate that is remembered, and is no long window. Unless some key `may_be_denied`, there is
    /// no denial to keep, and the table need not be searched.
    pub(super) fn set_rate_usage(
        &self,
        charge: &Charge,
        reading: &Reading,
        time: AnswerTime,
        may_be_denied: bool,
    ) {
        let used = charge.quota().burst().saturating_sub(reading.remaining);
        let until = time.latest + reading.reset;
        let entry_with = |denial| Entry { state: State::Rate { used, until, denial }, ..Entry::default() };
        if may_be_denied {
            self.change(charge.asker(), |entry| *entry = entry_with(entry.state.denial().map(Box::new)));
        } else {
            self.table.put_soon(charge.asker(), entry_with(None));
        }
    }

    /// The units that such a rate had left, and for how many milliseconds more that holds.
    pub(crate) fn rate_room(&self, charge: &Charge) -> Option<(u64, u64)> {
        let (used, until) =
            self.table.lock(charge.asker()).update(charge.asker(), |entry| match entry.state {
                State::Rate { used, until, .. } => Some((used, until)),
                State::Denial(Denial { remaining, burst, until, .. }) => {
                    Some((burst.saturating_sub(remaining), until))
                }
                State::Unknown | State::Usage { .. } | State::SlotsRefused { .. } => None,
            })??;
        let lasts = until.checked_sub(self.clock.steady_ms()).filter(|lasts| *lasts > 0)?;
        Some((charge.quota().burst().saturating_sub(used), lasts))
    }

    pub(super) fn usage(&self, charge: &Charge, now: u64) -> Usage {
        self.table
            .lock(charge.counter)
            .update(charge.counter, |entry| entry.usage(charge, now))
            .unwrap_or_default()
    }

    /// Counts units of a long window in this instance alone, until Redis next answers.
    pub(super) fn add_unsent(&self, charge: &Charge, units: i64) {
        let now = self.clock.wall_ms();
        let window = charge.quota().window(now);
        self.change(charge.counter, |entry| {
            let mut usage = entry.usage(charge, now);
            if usage.since < window.start {
                usage = Usage {
                    in_redis: Balance { used: 0, ..usage.in_redis },
                    since: window.start,
                    unsent: 0,
                    ..usage
                };
            }
            usage.unsent = usage.unsent.saturating_add_signed(units);
            // Under a slow clock, the count can be of a window that has yet to begin here.
            let until = charge.quota().window(usage.since.max(now)).end;
            entry.state = State::Usage { usage, until };
        });
    }

    /// Remembers a rate's denial for the local policy, and returns the time at which it ends.
    pub(super) fn set_denial(&self, charge: &Charge, reading: &Reading, time: AnswerTime) -> u64 {
        let quota = charge.quota();
        let until = time.latest + reading.retry;
        let denial = Denial {
            cost: charge.cost,
            remaining: reading.remaining,
            until,
            limit: quota.limit(),
            burst: quota.burst(),
            is_over_share: reading.is_over_share,
        };
        self.change(charge.asker(), |entry| entry.state = State::Denial(denial));
        until
    }

    /// The denial that Redis would still give. A smaller cost or a larger quota may well fit, so those get none.
    pub(super) fn denial(&self, charge: &Charge) -> Option<Reading> {
        let now = self.clock.steady_ms();
        let quota = charge.quota();
        let Denial { cost, remaining, until, limit, burst, is_over_share } =
            self.table.lock(charge.asker()).update(charge.asker(), |entry| entry.state.denial())??;
        let holds = now < until && charge.cost >= cost && quota.limit() <= limit && quota.burst() <= burst;
        holds.then(|| Reading {
            remaining: remaining.min(quota.burst()),
            retry: until - now,
            reset: until - now,
            is_over_share,
            ..Reading::default()
        })
    }

    /// Ends a denial whose cost fits in what is `remaining` now.
    pub(super) fn end_denial(&self, charge: &Charge, remaining: u64) {
        let mut shard = self.table.lock(charge.asker());
        let denial = shard.peek(charge.asker()).and_then(|entry| entry.state.denial());
        if denial.is_none_or(|denial| denial.cost > remaining) {
            return;
        }
        let has_newer_usage = shard.update(charge.asker(), |entry| match &mut entry.state {
            State::Rate { denial, .. } => denial.take().is_some(),
            _ => false,
        });
        if has_newer_usage != Some(true) {
            shard.remove(charge.asker());
        }
    }

    /// Starts to repeat a denied request's `reading`, until Redis could give another.
    pub(super) fn start_repeat(&self, charge: &Charge, reading: &Reading, time: AnswerTime) {
        let changes = [reading.reset, reading.blocked].into_iter().filter(|&wait| wait > 0);
        let until = time.earliest + changes.fold(REPEAT_MS, u64::min);
        let repeat = Box::new(Repeat {
            cost: charge.cost,
            weight: charge.weight(),
            bounds: charge.limit.bounds(),
            reading: *reading,
            answered_at: time.latest,
            until,
            renew_at: time.earliest + RENEW_MS,
        });
        self.change(charge.asker(), |entry| entry.repeat = Some(repeat));
        self.repeats.extend(until);
    }

    #[inline]
    pub(super) fn end_repeat(&self, charge: &Charge) {
        // A repetition that has ended can stay, unless a manual clock could be set back into its time.
        if self.repeats.is_ahead(&self.clock) || self.clock.manual_ms().is_some() {
            self.table.lock(charge.asker()).update(charge.asker(), |entry| entry.repeat = None);
        }
    }

    /// The present time, if any denial may still be repeated.
    #[inline]
    pub(super) fn time_if_repeating(&self) -> Option<u64> {
        self.repeats.time_if_ahead(&self.clock)
    }

    /// What is remembered of each of a request's charges, if that denies the request.
    pub(super) fn repeat_denial<'a>(
        &self,
        charges: impl Iterator<Item = &'a Charge>,
        need: Need,
        now: u64,
    ) -> Option<SmallVec<[Option<Reading>; 1]>> {
        let mut must_renew = false;
        let readings: SmallVec<[_; 1]> =
            SmallVec::from_iter(charges.map(|charge| self.look_up(charge, now, &mut must_renew)));
        let is_enough = need == Need::Any || readings.iter().all(Option::is_some);
        let denies = readings.iter().flatten().any(|reading| !reading.fits());
        (is_enough && denies && !must_renew).then_some(readings)
    }

    /// Does the same for a request with one charge.
    #[inline]
    pub(super) fn repeat_lone_denial(&self, charge: &Charge, now: u64) -> Option<Reading> {
        let mut must_renew = false;
        self.look_up(charge, now, &mut must_renew).filter(|reading| !reading.fits() && !must_renew)
    }

    /// Notes that slots have been refused for longer than any release takes to reach Redis.
    pub(crate) fn note_failed_slot_retry(&self, charge: &Charge) {
        let until = self.clock.steady_ms() + NO_SLOT_RETRY_MS;
        self.change(charge.asker(), |entry| entry.state = State::SlotsRefused { until });
    }

    pub(crate) fn has_failed_slot_retry(&self, charge: &Charge) -> bool {
        let now = self.clock.steady_ms();
        let is_recent = |entry: &Entry| matches!(entry.state, State::SlotsRefused { until } if now < until);
        self.table.lock(charge.asker()).peek(charge.asker()).is_some_and(is_recent)
    }

    pub(super) fn forget(&self, counter: CounterId) {
        self.table.lock(counter).remove(counter);
    }

    fn look_up(&self, charge: &Charge, now: u64, must_renew: &mut bool) -> Option<Reading> {
        self.table.lock(charge.asker()).update(charge.asker(), |entry| {
            let repeat =
                entry.repeat.as_mut().filter(|repeat| repeat.holds_at(now) && repeat.is_for(charge))?;
            if now >= repeat.renew_at {
                *must_renew = true;
                repeat.renew_at = u64::MAX;
            }
            Some(repeat.reading.aged(now - repeat.answered_at))
        })?
    }

    fn change(&self, id: CounterId, change: impl FnOnce(&mut Entry)) {
        let mut shard = self.table.lock(id);
        if shard.peek(id).is_some() {
            shard.update(id, change);
            return;
        }
        let mut entry = Entry::default();
        change(&mut entry);
        shard.insert(id, entry);
    }
}
