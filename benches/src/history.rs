//! What a billing period's history costs Redis, beside a sliding window at its full size.

use futures_util::future::join_all;
use tower_weir::{Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, ms};

use crate::load::{address, quantile, table};

const KEYS: u32 = 2000;
const DAY: u64 = 86_400_000;

struct Subject {
    redis: Redis,
    clock: ManualClock,
    limiter: Limiter,
    limit: Limit,
}

impl Subject {
    fn new(quota: Quota) -> Self {
        let (redis, clock) = (Redis::start(), ManualClock::new(ms(20_000 * DAY)));
        Self { limiter: redis.limiter_at(&clock), limit: Limit::new("api", quota), redis, clock }
    }

    /// Charges every key so many `times`, a `step` apart, 256 at once. Gives Redis's µs for each decision.
    async fn charge(&self, times: u32, step: u64) -> f64 {
        let cpu = || self.redis.number("used_cpu_sys") + self.redis.number("used_cpu_user");
        let (keys, before) = (Vec::from_iter((0..KEYS).map(|n| Key::ip(address(n)))), cpu());
        for _ in 0..times {
            self.clock.advance(ms(step));
            for some in keys.chunks(256) {
                let results = join_all(some.iter().map(|key| self.limiter.check(&self.limit, key))).await;
                assert!(results.iter().all(Result::is_ok));
            }
        }
        (cpu() - before) * 1e6 / f64::from(times * KEYS)
    }

    fn bytes(&self) -> u64 {
        let names = self.redis.keys();
        names.iter().take(20).map(|name| self.redis.get(&format!("MEMORY USAGE {name}"))).max().unwrap()
    }
}

pub async fn run() {
    let (window, billing) =
        (Subject::new(Quota::per_hour(1_000_000)), Subject::new(Quota::per_month(1_000_000)));
    window.charge(130, 56_250).await;
    billing.charge(1, 0).await;
    let (new, mut max_bytes) = (billing.bytes(), 0);
    for (times, step) in [(80, 5 * DAY), (140, DAY / 2), (24, 1_800_000), (30, 60_000)] {
        for _ in 0..times {
            billing.charge(1, step).await;
            max_bytes = max_bytes.max(billing.bytes());
        }
    }
    table("A billing period's key, by `MEMORY USAGE`", "new, bytes | the most in 470 days");
    println!("| {new} | {max_bytes} |");

    table("Keys with a full history", "a key is charged | sliding-window, Redis µs | billing | ratio");
    for (name, step) in [("ten times a second", 100), ("once a minute", 60_000)] {
        let mut rounds = Vec::new();
        for _ in 0..9 {
            rounds.push([window.charge(30, step).await, billing.charge(30, step).await]);
        }
        let median = |of: fn(&[f64; 2]) -> f64| quantile(&mut Vec::from_iter(rounds.iter().map(of)), 0.5);
        println!(
            "| {name} | {:.1} | {:.1} | {:.2} |",
            median(|it| it[0]),
            median(|it| it[1]),
            median(|it| it[1] / it[0])
        );
    }
}
