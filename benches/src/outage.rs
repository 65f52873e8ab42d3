//! What requests feel when Redis fails. These use the default deadline of 250 ms.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tower_weir::{DecidedBy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Redis, Sentinels, block_until, ms, peak_memory, until};

use crate::load::{grouped, quantile, table};

fn limit() -> Limit {
    Limit::new("api", Quota::per_minute(u32::MAX))
}

async fn decided_by_redis(limiter: &Limiter, key: &Key) -> bool {
    limiter.check(&limit(), key).await.unwrap().decided_by() == DecidedBy::Redis
}

/// 256 callers that pause 5 ms between requests. Gives when each request started, and its latency in ms.
async fn traffic(limiter: Limiter, time: Duration) -> Vec<(Instant, f64)> {
    let end = Instant::now() + time;
    let caller = |limiter: Limiter| async move {
        let mut requests = Vec::new();
        while Instant::now() < end {
            let start = Instant::now();
            decided_by_redis(&limiter, &Key::id(fastrand::u32(..100_000))).await;
            requests.push((start, start.elapsed().as_secs_f64() * 1e3));
            tokio::time::sleep(ms(5)).await;
        }
        requests
    };
    join_all((0..256).map(|_| tokio::spawn(caller(limiter.clone()))))
        .await
        .into_iter()
        .flat_map(Result::unwrap)
        .collect()
}

/// Runs `fault`, which returns when a server is ready again, and prints how soon `key` is limited.
async fn resumes(name: &str, redis: RedisConfig, key: Key, fault: impl FnOnce()) {
    let limiter = Limiter::redis(redis).unwrap();
    until("Redis decides", async || decided_by_redis(&limiter, &key).await).await;
    let background = tokio::spawn({
        let limiter = limiter.clone();
        async move {
            for n in 0.. {
                tokio::spawn({
                    let limiter = limiter.clone();
                    async move { decided_by_redis(&limiter, &Key::id(n)).await }
                });
                tokio::time::sleep(ms(1)).await;
            }
        }
    });
    fault();
    let ready = Instant::now();
    until("limiting resumes", async || decided_by_redis(&limiter, &key).await).await;
    println!("| {name} | {} |", ready.elapsed().as_millis());
    background.abort();
}

pub async fn timing() {
    let mut redis = Redis::start();
    let running = tokio::spawn(traffic(Limiter::redis(redis.url()).unwrap(), ms(7000)));
    tokio::time::sleep(ms(1000)).await;
    redis.process.signal("STOP");
    let frozen = Instant::now();
    let requests = running.await.unwrap();
    redis.process.signal("CONT");
    let since = |time| {
        Vec::from_iter(
            requests.iter().filter(|(start, _)| *start + ms(500) >= frozen + time).map(|request| request.1),
        )
    };
    let (mut all, mut open) = (since(ms(0)), since(ms(1500)));
    table("Redis frozen for 6 s", "requests | slowest, ms | p99 from a second in, ms");
    println!(
        "| {} | {:.1} | {:.4} |",
        grouped(all.len() as f64),
        quantile(&mut all, 1.0),
        quantile(&mut open, 0.99)
    );

    table("From a server being ready to limiting", "fault | ms");
    let pause = || std::thread::sleep(ms(3300));
    resumes("frozen, then resumed", redis.url().into(), Key::global(), || {
        redis.process.signal("STOP");
        pause();
        redis.process.signal("CONT");
    })
    .await;
    resumes("killed, then restarted", redis.url().into(), Key::global(), || {
        redis.process.kill();
        pause();
        redis.restart();
    })
    .await;
    for (how, signal) in [("killed", "KILL"), ("frozen", "STOP")] {
        let fail_over = |from: &Redis, to: &Redis| {
            from.process.signal(signal);
            block_until("the replica is promoted", || to.is_primary());
        };
        let group = Sentinels::start();
        resumes(&format!("Sentinel primary {how}"), group.config(), Key::global(), || {
            fail_over(&group.primary, &group.replica)
        })
        .await;
        let cluster = Cluster::start(true);
        let key = cluster.keys_on(0, 1).remove(0);
        resumes(&format!("Cluster primary {how}"), cluster.config(), key, || {
            fail_over(&cluster.nodes[0], &cluster.nodes[3])
        })
        .await;
    }
}

pub async fn memory() {
    let redis = Redis::start();
    let limiter = Limiter::redis(redis.url()).unwrap();
    until("Redis decides", async || decided_by_redis(&limiter, &Key::global()).await).await;
    let (before, end) = (peak_memory(std::process::id()).unwrap(), Instant::now() + ms(60_000));
    redis.process.signal("STOP");
    let caller = |limiter: Limiter| async move {
        let (limit, mut requests) = (limit(), 0_u32);
        while Instant::now() < end {
            limiter.check(&limit, &Key::id(fastrand::u32(..1_000_000))).await.unwrap();
            requests += 1;
            tokio::task::yield_now().await;
        }
        requests
    };
    let requests: u32 = join_all((0..256).map(|_| tokio::spawn(caller(limiter.clone()))))
        .await
        .into_iter()
        .map(Result::unwrap)
        .sum();
    table("Redis frozen for 60 s, a million keys, local policy", "requests | peak memory added, MiB");
    println!(
        "| {} | {:.1} |",
        grouped(requests.into()),
        (peak_memory(std::process::id()).unwrap() - before) as f64 / f64::from(1 << 20)
    );
}
