//! Weir beside the baseline and its peers.

use std::time::Instant;

use axum::Router;
use tower_weir::{Algorithm, Quota};
use weir_tests::{Fault, Redis, Relay, ms};

use crate::{
    contenders::{baseline, weir_at},
    load::{Figures, MANY_KEYS, Subject, Work, quantile, rounds, table},
};

pub const DEFAULT: &str = "Weir, default";
pub const PEER: &str = "tower-rate-limit-redis";

type Contenders = Vec<(&'static str, Router)>;

#[cfg_attr(not(feature = "peers"), allow(unused_variables, unused_mut))]
async fn on_redis(url: &str, per_minute: u32, work: Work) -> Contenders {
    let quota = Quota::per_minute(per_minute);
    let mut all = vec![
        (DEFAULT, weir_at(url, quota)),
        ("Weir, token-bucket", weir_at(url, quota.with_algorithm(Algorithm::TokenBucket).unwrap())),
        ("baseline", baseline(url, per_minute)),
    ];
    #[cfg(feature = "peers")]
    all.extend([
        (PEER, crate::peers::tower_rate_limit_redis(url, per_minute).await),
        ("barnacle-rs", crate::peers::barnacle(url, per_minute, work.callers)),
    ]);
    all
}

/// Prints a table with each one's throughput as a multiple of that of the `references`.
pub async fn contest(title: &str, all: Contenders, work: Work, redis: &[Redis], references: &[&str]) {
    let (names, apps): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let results: Vec<_> = names.into_iter().zip(rounds(&apps, work, redis).await).collect();
    let references: Vec<_> = results.iter().filter(|(name, _)| references.contains(name)).collect();
    let columns: String = references.iter().map(|(name, _)| format!(" | × {name}")).collect();
    table(title, &format!("contender | {}{columns}", Figures::HEADER));
    for (name, rounds) in &results {
        let ratio = |(_, others): &&(_, Vec<Figures>)| {
            let ratios = rounds.iter().zip(others).map(|(one, other)| one.per_second / other.per_second);
            format!(" | {:.2}", quantile(&mut Vec::from_iter(ratios), 0.5))
        };
        println!(
            "| {name} | {}{} |",
            Figures::median(rounds),
            references.iter().map(ratio).collect::<String>()
        );
    }
}

pub async fn near() {
    let redis = [Redis::start()];
    let all = on_redis(&redis[0].url(), 100, MANY_KEYS).await;
    contest("100,000 keys at 100/min", all, MANY_KEYS, &redis, &[PEER]).await;
}

/// An open loop, in which every request finds the instance, its connection and Redis idle.
pub async fn quiet() {
    const REQUESTS: u32 = 600;
    let mut contenders = Vec::new();
    for wanted in [DEFAULT, PEER] {
        // Each has a server of its own, so that its commands can be counted.
        let redis = Redis::start();
        let all = on_redis(&redis.url(), 100, Work { callers: 1, ..MANY_KEYS }).await;
        let Some((name, mut app)) = all.into_iter().find(|(name, _)| *name == wanted) else { continue };
        app.admits(0).await;
        tokio::time::sleep(ms(200)).await;
        redis.run("CONFIG RESETSTAT");
        contenders.push((name, app, redis, Vec::new()));
    }
    for client in 0..REQUESTS {
        for (_, app, _, latencies) in &mut contenders {
            tokio::time::sleep(ms(24)).await;
            let mut app = app.clone();
            let timed = tokio::spawn(async move {
                let start = Instant::now();
                assert!(app.admits(client % 100).await);
                start.elapsed().as_secs_f64() * 1e6
            });
            latencies.push(timed.await.unwrap());
        }
    }
    table(
        "20 requests a second",
        "contender | p50 µs | p99 µs | Redis's reads for a request | scripts | PINGs",
    );
    for (name, _, redis, latencies) in &mut contenders {
        let each = |count: f64| count / f64::from(REQUESTS);
        let (reads, scripts) =
            (each(redis.number("total_reads_processed")), each(redis.script_calls() as f64));
        let (p50, p99) = (quantile(latencies, 0.5), quantile(latencies, 0.99));
        println!("| {name} | {p50:.0} | {p99:.0} | {reads:.2} | {scripts:.2} | {} |", redis.calls("ping"));
    }
}

pub async fn far() {
    let redis = [Redis::start()];
    for delay in [2, 20] {
        let relay = Relay::start(redis[0].port, Fault::Delay(ms(delay), ms(0)));
        let mut all = on_redis(&relay.url(), 100, MANY_KEYS).await;
        all.retain(|(name, _)| name.starts_with("Weir") || *name == PEER);
        contest(&format!("100,000 keys, Redis {delay} ms away"), all, MANY_KEYS, &redis, &[PEER]).await;
    }
}
