mod activity;
mod algorithms;
mod batching;
mod billing;
mod blocks;
mod clock_steps;
mod credits;
mod debt;
mod fair;
mod floods;
mod history;
mod inputs;
mod invoices;
mod keys;
mod leases;
mod once;
mod overrides;
mod plan_changes;
mod properties;
mod recent_denials;
mod reports;
mod reservations;
mod runtimes;
mod settings;
mod several_limits;
mod slots;
mod spans;
mod state_format;
mod state_format_2;
mod state_format_3;
mod thresholds;
mod top;
mod usage;
mod vectors;
mod waiting;

use std::time::Duration;

pub use billing::between;
pub use inputs::says;
pub use keys::odd_keys;
use tower_weir::{Allowed, Charge, Denied, Key, Limit, Limiter, ManualClock, Usage};
use weir_tests::ms;

/// A midnight, so that every usual window starts here.
pub const START: u64 = 1_790_035_200_000;
pub const DAY: u64 = 86_400_000;

pub fn clock() -> ManualClock {
    ManualClock::new(ms(START))
}

/// A clock that follows tokio's paused time.
pub fn following_clock() -> ManualClock {
    let (clock, start) = (clock(), tokio::time::Instant::now());
    let moved = clock.clone();
    tokio::spawn(async move {
        // It is always a step ahead, so that it is right for whoever wakes at the next.
        for step in (10..).step_by(10) {
            tokio::time::sleep_until(start + ms(step - 5)).await;
            moved.set(ms(START + step));
        }
    });
    clock
}

pub fn time(at: u64) -> std::time::SystemTime {
    std::time::UNIX_EPOCH + ms(at)
}

pub async fn used(limiter: &Limiter, limit: &Limit) -> u64 {
    limiter.peek(limit, &key()).await.unwrap().used()
}

pub async fn spent(limiter: &Limiter, limit: &Limit, start: u64, end: u64) -> u64 {
    limiter.spent(limit, &key(), time(start)..time(end)).await.unwrap()
}

pub fn key() -> Key {
    Key::id("alice")
}

pub async fn charge(limiter: &Limiter, limit: &Limit, cost: u64) -> Result<Allowed, Denied> {
    limiter.check_all([Charge::new(limit, &key()).cost(cost)]).await
}

pub async fn remaining(limiter: &Limiter, limit: &Limit) -> u64 {
    limiter.peek(limit, &key()).await.unwrap().remaining()
}

/// How many of `count` requests at once are admitted.
pub async fn burst(limiter: &Limiter, limit: &Limit, key: &Key, count: usize) -> usize {
    let results = futures_util::future::join_all((0..count).map(|_| limiter.check(limit, key))).await;
    results.iter().filter(|result| result.is_ok()).count()
}

/// All that a caller can see of a decision.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seen {
    pub allowed: bool,
    pub delay: Duration,
    /// Remaining, retry after, reset and block, for each limit.
    pub limits: Vec<(u64, Option<Duration>, Duration, Option<Duration>)>,
}

impl Seen {
    pub fn of(result: &Result<Allowed, Denied>) -> Self {
        match result {
            Ok(allowed) => Self::new(true, allowed.delay(), allowed.usages()),
            Err(denied) => Self::new(false, ms(0), denied.usages()),
        }
    }

    pub fn new<'a>(allowed: bool, delay: Duration, usages: impl Iterator<Item = &'a Usage>) -> Self {
        let limits =
            usages.map(|usage| (usage.remaining(), usage.retry_after(), usage.reset(), usage.blocked_for()));
        Self { allowed, delay, limits: limits.collect() }
    }
}
