//! What Redis last said of a counter: the usage of a long window, or any other quota's denial.

use crate::{
    algorithm::{Balance, Reading},
    model::{Charge, Clock, Now},
    store::table::{Expiring, Table},
};

/// How far this machine's clock is expected to be from Redis's at most.
const MAX_SKEW_MS: u64 = 60_000;

pub(super) struct LastKnown {
    table: Table<Entry>,
    clock: Clock,
}

enum Entry {
    /// The times are by the wall clock.
    Usage { usage: Usage, until: u64 },
    /// The time is by the steady clock. The quota's limit and burst show whether the plan has changed since.
    Denial { cost: u64, remaining: u64, until: u64, limit: u64, burst: u64, is_over_share: bool },
}

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) in_redis: Balance,
    /// When the window of these counts began.
    pub(super) since: u64,
    /// The units that this instance has admitted since then and will never send, because Redis may have them already
    /// or the backlog was full.
    pub(super) unsent: u64,
}

impl Expiring for Entry {
    fn is_stale(&self, now: Now) -> bool {
        match *self {
            Self::Usage { usage, until } => now.wall >= until && usage.in_redis.credits_spent == 0,
            Self::Denial { until, .. } => now.steady >= until,
        }
    }
}

impl Entry {
    /// A billing period's entry is used even after its window has ended, because its spent credits still apply.
    fn usage(&self, charge: &Charge, now: u64) -> Usage {
        match *self {
            Self::Usage { usage, until } if now < until || charge.quota().is_billing_period() => usage,
            _ => Usage::default(),
        }
    }
}

impl LastKnown {
    pub(super) fn new(bytes: usize, clock: &Clock) -> Self {
        Self { table: Table::new(bytes, clock), clock: clock.clone() }
    }

    pub(super) fn set_usage(&self, charge: &Charge, reading: &Reading, used: u64) {
        let in_redis = Balance { used, credits_spent: reading.credits_spent };
        if in_redis == Balance::default() {
            return self.forget(charge);
        }
        let quota = charge.quota();
        let now = self.clock.wall_ms();
        // Near a boundary, Redis's clock and ours can be in different windows, and the count is of Redis's.
        let time_in_window = if quota.is_billing_period() {
            reading.mark
        } else if reading.blocked == 0 {
            (now + reading.reset).saturating_sub(quota.period_ms() / 2)
        } else {
            // Under a block the reset time does not show which window the count belongs to. The earlier window is the
            // safe guess, because a count from it must never be held against the client for the whole of the next
            // one.
            now.saturating_sub(MAX_SKEW_MS)
        };
        let window = quota.window(time_in_window);
        let usage = Usage { in_redis, since: window.start, unsent: 0 };
        self.table.put_soon(charge.counter, Entry::Usage { usage, until: window.end });
    }

    pub(super) fn usage(&self, charge: &Charge, now: u64) -> Usage {
        self.table
            .lock(charge.counter)
            .update(charge.counter, |entry| entry.usage(charge, now))
            .unwrap_or_default()
    }

    pub(super) fn add_unsent(&self, charge: &Charge, units: i64) {
        let now = self.clock.wall_ms();
        let mut shard = self.table.lock(charge.counter);
        let mut usage = shard.peek(charge.counter).map(|entry| entry.usage(charge, now)).unwrap_or_default();
        let window = charge.quota().window(now);
        if usage.since < window.start {
            usage = Usage { in_redis: Balance { used: 0, ..usage.in_redis }, since: window.start, unsent: 0 };
        }
        usage.unsent = usage.unsent.saturating_add_signed(units);
        shard.put(charge.counter, Entry::Usage { usage, until: window.end });
    }

    /// Remembers a denial, and returns the time at which it ends.
    pub(super) fn set_denial(&self, charge: &Charge, reading: &Reading) -> u64 {
        let quota = charge.quota();
        let until = self.clock.steady_ms() + reading.retry;
        let entry = Entry::Denial {
            cost: charge.cost,
            remaining: reading.remaining,
            until,
            limit: quota.limit(),
            burst: quota.burst(),
            is_over_share: reading.is_over_share,
        };
        self.table.lock(charge.asker()).put(charge.asker(), entry);
        until
    }

    /// The denial that Redis would still give. A smaller cost or a larger quota may well fit, so those get none.
    pub(super) fn denial(&self, charge: &Charge) -> Option<Reading> {
        let now = self.clock.steady_ms();
        let quota = charge.quota();
        self.table.lock(charge.asker()).update(charge.asker(), |entry| match *entry {
            Entry::Denial { cost, remaining, until, limit, burst, is_over_share }
                if now < until && charge.cost >= cost && quota.limit() <= limit && quota.burst() <= burst =>
            {
                Some(Reading {
                    remaining: remaining.min(quota.burst()),
                    retry: until - now,
                    reset: until - now,
                    is_over_share,
                    ..Reading::default()
                })
            }
            _ => None,
        })?
    }

    /// Ends a denial whose cost fits in what is `remaining` now.
    pub(super) fn end_denial(&self, charge: &Charge, remaining: u64) {
        let mut shard = self.table.lock(charge.asker());
        if matches!(shard.peek(charge.asker()), Some(&Entry::Denial { cost, .. }) if cost <= remaining) {
            shard.remove(charge.asker());
        }
    }

    pub(super) fn forget(&self, charge: &Charge) {
        self.table.lock(charge.asker()).remove(charge.asker());
    }
}
