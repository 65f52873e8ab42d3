use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, Key, Limit, Limiter, Quota, RedisConfig, Top};
use weir_tests::{ALGORITHMS, Cluster, Redis, Sentinels, ms, patient, quota};

use super::{DAY, clock, odd_keys};

async fn top(limiter: &Limiter, limit: &Limit) -> Top {
    limiter.top([limit.clone()], |limit, _| limit.quota(), |_| {}).await.unwrap().remove(0)
}

/// Key n uses n units.
async fn spend(limiter: &Limiter, limit: &Limit, keys: u64) {
    let charges = (1..=keys).map(|n| limiter.check_all([Charge::new(limit, &Key::id(n)).cost(n)]));
    assert!(join_all(charges).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn the_busiest_keys_are_found_on_every_topology() {
    let (redis, group, cluster) = (Redis::start(), Sentinels::start(), Cluster::start(false));
    for config in [RedisConfig::url(redis.url()), group.config(), cluster.config()] {
        let (limiter, limit) = (patient().redis(config).unwrap(), Limit::new("api", Quota::per_day(500)));
        spend(&limiter, &limit, 500).await;
        spend(&limiter, &Limit::new("api:other", Quota::per_day(500)), 9).await;
        limiter.block(&limit, &Key::id("idle"), ms(DAY)).await.unwrap();

        let top = top(&limiter, &limit).await;
        assert_eq!((top.keys, top.at_limit, top.other_counters), (501, 2, 0));
        let found = Vec::from_iter(top.usages.iter().map(|usage| (usage.key().clone(), usage.used())));
        assert_eq!(found, Vec::from_iter((481..=500).rev().map(|n| (Key::id(n), n))));
    }
}

#[tokio::test]
async fn every_algorithm_is_read_and_nothing_is_written() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    for algorithm in ALGORITHMS {
        let limit = Limit::new(algorithm.to_string(), quota(algorithm, 5, DAY));
        spend(&limiter, &limit, 5).await;
        clock.advance(ms(1));
        let changes = redis.number("rdb_changes_since_last_save");
        let top = top(&limiter, &limit).await;
        assert_eq!((top.keys, top.at_limit, top.usages[0].used()), (5, 1, 5), "{algorithm}");
        assert_eq!(redis.number("rdb_changes_since_last_save"), changes, "{algorithm}");
    }
    let slots = Limit::new("streams", Quota::concurrent(3));
    let _permit = limiter.acquire(&slots, &Key::id(1)).await.unwrap();
    assert_eq!(top(&limiter, &slots).await.usages[0].used(), 1);
}

#[tokio::test]
async fn odd_keys_and_prefixes_are_read_back_and_strangers_are_passed_over() {
    let redis = Redis::start();
    let limiter = |prefix: &str| patient().prefix(prefix).redis(redis.url()).unwrap();
    let (ours, neighbour) = (limiter("a*"), limiter("ab"));
    let limit = Limit::new("{a}:".repeat(30), Quota::per_day(5));
    let keys = odd_keys();
    for key in &keys {
        ours.check(&limit, key).await.unwrap();
    }
    neighbour.check(&limit, &Key::id("theirs")).await.unwrap();
    ours.check(&limit.with_quota(quota(Algorithm::FixedWindow, 5, DAY)), &Key::id("plan")).await.unwrap();
    let name = redis.keys().into_iter().find(|name| name.contains("theirs")).unwrap();
    redis.run(&format!("SADD {} 1", name.replacen("ab", "a*", 1)));
    redis.run("SET a*:v1:{junk 1");

    let top = top(&ours, &limit).await;
    assert_eq!((top.keys, top.other_counters), (keys.len() as u64, 1));
    assert!(top.usages.iter().all(|usage| keys.contains(usage.key())));
}
