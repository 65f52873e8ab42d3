//! The default policy: what it costs while Redis is up, and how it carries monthly quotas through an outage.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::{task::block_in_place, time::sleep};
use tower_weir::{FailurePolicy, Key, Limit, Limiter, Quota, RateLimitLayer, Rule};
use weir_tests::{Redis, ms, patient, peak_memory, until};

use crate::{
    contenders::{finish, route},
    load::{MANY_KEYS, grouped, quantile, rounds, table},
};

/// The closed policy remembers no usage and no denial, so it is the measure of what that costs.
pub async fn cost() {
    let redis = [Redis::start()];
    table("100,000 keys", "quota | default policy, decisions/s | closed | ratio");
    for quota in [Quota::per_minute(1000), Quota::per_month(1_000_000)] {
        let subjects = [FailurePolicy::Local, FailurePolicy::Closed].map(|policy| {
            let limiter = patient().on_failure(policy).redis(redis[0].url()).unwrap();
            finish(route().layer(RateLimitLayer::new(limiter, Rule::new("api", quota))))
        });
        // The difference is smaller than this machine's noise, so it takes three times the usual rounds.
        let mut rates = Vec::new();
        for _ in 0..3 {
            let rounds = rounds(&subjects, MANY_KEYS, &redis).await;
            rates.extend(
                rounds[0].iter().zip(&rounds[1]).map(|(local, closed)| [local.per_second, closed.per_second]),
            );
        }
        let median = |of: fn(&[f64; 2]) -> f64| quantile(&mut Vec::from_iter(rates.iter().map(of)), 0.5);
        let [local, closed] = [median(|rates| rates[0]), median(|rates| rates[1])].map(grouped);
        println!("| {quota} | {local} | {closed} | {:.2} |", median(|rates| rates[0] / rates[1]));
    }
}

const KEYS: usize = 100_000;
/// The first so many keys are spent before the outage, and as many more are blocked.
const BARRED: usize = 1000;
const OUTAGE: Duration = ms(60_000);

fn plan(key: usize) -> Limit {
    Limit::new("plan", Quota::per_month(if key < BARRED { 1 } else { 1_000_000 }))
}

#[derive(Default)]
struct Tally {
    /// For each key, the units that were admitted, and how many of all its requests are in doubt.
    keys: Vec<[AtomicU64; 2]>,
    requests: AtomicU64,
    honest_refused: AtomicU64,
    barred_admitted: AtomicU64,
    /// Once every instance has Redis back, the latencies in ms, and the requests that it did not decide.
    is_catching_up: AtomicBool,
    latencies: Mutex<Vec<f64>>,
    undecided: AtomicU64,
    stop: AtomicBool,
}

async fn call(limiter: Limiter, tally: Arc<Tally>) {
    let plans = [plan(0), plan(KEYS)];
    while !tally.stop.load(Relaxed) {
        let (key, is_catching_up, start) =
            (fastrand::usize(..KEYS), tally.is_catching_up.load(Relaxed), Instant::now());
        let told = limiter.check(&plans[usize::from(key >= BARRED)], &Key::id(key)).await;
        let add = |counter: &AtomicU64, is_so: bool| counter.fetch_add(is_so.into(), Relaxed);
        add(&tally.requests, true);
        add(&tally.keys[key][0], told.is_ok());
        add(
            &tally.keys[key][1],
            told.as_ref().map_or_else(|denied| denied.is_in_doubt(), |allowed| allowed.is_in_doubt()),
        );
        add(&tally.honest_refused, told.is_err() && key >= 2 * BARRED);
        add(&tally.barred_admitted, told.is_ok() && key < 2 * BARRED);
        if is_catching_up {
            add(&tally.undecided, told.is_ok_and(|allowed| allowed.store_error().is_some()));
            tally.latencies.lock().push(start.elapsed().as_secs_f64() * 1e3);
        }
        sleep(ms(2)).await;
    }
}

pub async fn catch_up() {
    let mut redis = Redis::durable();
    let (fleet, operator) = ([(); 3].map(|()| Limiter::redis(redis.url()).unwrap()), redis.limiter());
    let tally = Arc::new(Tally { keys: (0..KEYS).map(|_| Default::default()).collect(), ..Tally::default() });
    let before = peak_memory(std::process::id()).unwrap();
    for key in BARRED..2 * BARRED {
        operator.block(&plan(key), &Key::id(key), ms(3_600_000)).await.unwrap();
    }
    // Every instance hears of every key, as it would in a month.
    for limiter in &fleet {
        let visit = async |key| {
            if let Ok(allowed) = limiter.check(&plan(key), &Key::id(key)).await {
                assert!(allowed.store_error().is_none());
                tally.keys[key][0].fetch_add(1, Relaxed);
            }
        };
        stream::iter(0..KEYS).for_each_concurrent(256, visit).await;
    }

    let callers = Vec::from_iter(
        fleet.iter().cycle().take(96).map(|limiter| tokio::spawn(call(limiter.clone(), tally.clone()))),
    );
    sleep(ms(2000)).await;
    redis.process.kill();
    sleep(OUTAGE).await;
    let pending: usize = fleet.iter().map(|limiter| limiter.health().owed()).sum();
    block_in_place(|| redis.restart());
    until("Redis has loaded its data", async || redis.info("loading").is_some_and(|loading| loading == "0"))
        .await;
    let back = Instant::now();
    for limiter in &fleet {
        until("the instance has Redis back", async || limiter.ping().await.is_ok()).await;
    }
    tally.is_catching_up.store(true, Relaxed);
    until("nothing is pending", async || fleet.iter().all(|limiter| limiter.health().owed() == 0)).await;
    let took = back.elapsed();
    tally.stop.store(true, Relaxed);
    join_all(callers).await.into_iter().for_each(Result::unwrap);

    until("the operator has Redis back", async || operator.ping().await.is_ok()).await;
    let is_wrong = async |key: usize| {
        let [admitted, in_doubt] = tally.keys[key].each_ref().map(|count| count.load(Relaxed));
        operator.peek(&plan(key), &Key::id(key)).await.unwrap().used().abs_diff(admitted) > in_doubt
    };
    let wrong = stream::iter(0..KEYS)
        .map(is_wrong)
        .buffer_unordered(256)
        .filter(|is_wrong| std::future::ready(*is_wrong))
        .count()
        .await;
    let (count, mut latencies) =
        (|counter: &AtomicU64| grouped(counter.load(Relaxed) as f64), tally.latencies.lock());
    table("Redis unavailable for 60 s: three instances, 100,000 monthly keys", "figure | result");
    for (figure, result) in [
        ("Requests", count(&tally.requests)),
        ("Honest clients refused", count(&tally.honest_refused)),
        ("Spent or blocked keys admitted", count(&tally.barred_admitted)),
        ("Pending adjustments when Redis came back", grouped(pending as f64)),
        ("Seconds until it had them all", format!("{:.1}", took.as_secs_f64())),
        ("Requests meanwhile that it did not decide", count(&tally.undecided)),
        (
            "Their p99 and slowest, ms",
            format!("{:.0}, {:.0}", quantile(&mut latencies, 0.99), quantile(&mut latencies, 1.0)),
        ),
        ("Requests in doubt", tally.keys.iter().map(|key| key[1].load(Relaxed)).sum::<u64>().to_string()),
        ("Keys whose count is off by more than those", wrong.to_string()),
        (
            "Memory added for each instance, MiB",
            ((peak_memory(std::process::id()).unwrap() - before) / 3 / (1 << 20)).to_string(),
        ),
    ] {
        println!("| {figure} | {result} |");
    }
}
