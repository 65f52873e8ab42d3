//! What requests in flight cost Redis.

use futures_util::future::join_all;
use tower_weir::{Key, Limit, Limiter, Quota};
use weir_tests::{Redis, ms};

use crate::{
    contenders::limiter,
    load::{MANY_KEYS, Subject, quantile, rounds, table},
};

#[derive(Clone)]
struct Check(Limiter, Limit);

impl Subject for Check {
    async fn admits(&mut self, client: u32) -> bool {
        self.0.check(&self.1, &Key::id(client)).await.is_ok()
    }
}

pub async fn run() {
    let redis = [Redis::start()];
    let (limiter, slots) = (limiter(redis[0].url()), Limit::new("streams", Quota::concurrent(100)));
    let subjects =
        [Limit::new("api", Quota::per_minute(100)), slots.clone()].map(|limit| Check(limiter.clone(), limit));
    let rounds = rounds(&subjects, MANY_KEYS, &redis).await;
    let median = |of: &dyn Fn(usize) -> f64| quantile(&mut Vec::from_iter((0..rounds[0].len()).map(of)), 0.5);
    let [rate, slot] = [0, 1].map(|subject| median(&|round| rounds[subject][round].redis_us));
    table("100,000 keys", "Redis µs for a rate decision | to take and free a slot | ratio");
    println!(
        "| {rate:.1} | {slot:.1} | {:.2} |",
        median(&|round| rounds[1][round].redis_us / rounds[0][round].redis_us)
    );

    limiter.flush().await;
    redis[0].run("FLUSHALL");
    let keys = Vec::from_iter((0..10_000).map(Key::id));
    let permits = join_all(keys.iter().map(|key| limiter.acquire(&slots, key))).await;
    assert!(permits.iter().all(Result::is_ok));
    let cpu = || redis[0].number("used_cpu_sys") + redis[0].number("used_cpu_user");
    let (before, writes) = (cpu(), redis[0].calls("set"));
    tokio::time::sleep(ms(30_000)).await;
    table(
        "10,000 slots on as many keys, held for 30 s",
        "renewals | share of a core, Redis's idling included",
    );
    println!("| {} | {:.2}% |", redis[0].calls("set") - writes, (cpu() - before) / 30.0 * 100.0);
}
