//! What an instance keeps of Redis's answers for a billing period, so that it can restore the count after a loss of data.

use crate::{
    algorithm::{Balance, Reading},
    model::{Charge, Key, Limit, Window},
    store::AnswerTime,
};

/// Falls of the count that are this close together may all come from one loss.
const ONE_LOSS_MS: u64 = 1000;

/// A billing period's balance, as one answer had it.
#[derive(Clone, Copy)]
pub(super) struct Count {
    pub(super) balance: Balance,
    pub(super) redis_time: u64,
    pub(super) time: AnswerTime,
}

impl Count {
    pub(super) fn of(reading: &Reading, time: AnswerTime) -> Self {
        Self { balance: Balance::of(reading), redis_time: reading.refund_tag, time }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CountSource {
    /// The answer to this instance's own refund or reset, which explains a lower count.
    OwnRefund,
    /// It was read from a receipt, so it can be older than the latest answer.
    Receipt,
    Other,
}

pub(super) struct Answers {
    pub(super) limit: Limit,
    pub(super) key: Key,
    limit_size: usize,
    latest: Count,
    /// The count before it last fell, and when that was. Redis can lose data while its connections stay open, and then
    /// answers for a moment before the loss is noticed.
    /// It is boxed because few keys have one, and the size of this type decides how many keys an instance can remember.
    before_fall: Option<Box<(Count, u64)>>,
}

impl Answers {
    /// Takes a limit and the memory that keeping it adds.
    pub(super) fn new((limit, limit_size): (Limit, usize), key: &Key, latest: Count) -> Self {
        Self { limit, key: key.clone(), limit_size, latest, before_fall: None }
    }

    pub(super) fn heap_size(&self) -> usize {
        size_of::<Self>() + self.limit_size + self.before_fall.as_deref().map_or(0, size_of_val)
    }

    pub(super) fn charge(&self) -> Charge {
        Charge::of(self.limit.clone(), self.key.clone())
    }

    pub(super) fn set_limit(&mut self, limit: &Limit, intern: impl FnOnce() -> (Limit, usize)) {
        if !self.limit.is_like(limit) {
            (self.limit, self.limit_size) = intern();
        }
    }

    /// Takes in the count of this `window`, and returns whether it is the newest.
    pub(super) fn add(&mut self, count: Count, window: Window, source: CountSource) -> bool {
        if source == CountSource::Receipt && count.time.earliest < self.latest.time.earliest {
            return false;
        }
        let previous = std::mem::replace(&mut self.latest, count);
        let has_fewer_units =
            previous.redis_time >= window.start && count.balance.used < previous.balance.used;
        let has_fallen = has_fewer_units || count.balance.credits_spent < previous.balance.credits_spent;
        if has_fallen && source != CountSource::OwnRefund {
            let recent = self
                .before_fall
                .as_deref()
                .copied()
                .filter(|(_, fell_at)| count.time.latest < fell_at + ONE_LOSS_MS);
            let higher = recent.filter(|(earlier, _)| earlier.balance.used > previous.balance.used);
            self.before_fall =
                Some(Box::new((higher.map_or(previous, |(earlier, _)| earlier), count.time.latest)));
        }
        true
    }

    /// Notes that the key was reset by the time `before`, and returns whether the latest count is older than that.
    pub(super) fn reset(&mut self, before: u64) -> bool {
        self.before_fall = None;
        let is_older = self.latest.time.earliest <= before;
        if is_older {
            self.latest.balance.used = 0;
        }
        is_older
    }

    /// The count to restore, if Redis was last seen to have all its data at this time.
    pub(super) fn before_loss(&self, whole_at: u64) -> Count {
        let before_fall = self.before_fall.as_deref().copied();
        before_fall.filter(|(_, fell_at)| *fell_at >= whole_at).map_or(self.latest, |(count, _)| count)
    }
}
