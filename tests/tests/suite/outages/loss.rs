//! A Redis that loses its data is noticed, and blocks outlast that.

use std::time::Duration;

use tower_weir::{Key, Limit, Limiter, Quota};
use weir_tests::{Logs, Redis, Twemproxy, ms, patient, until};

use super::has_caught_up;
use crate::limiter::{clock, key};

const HOUR: Duration = Duration::from_secs(3600);

fn api() -> Limit {
    Limit::new("api", Quota::per_month(10))
}

/// Waits until an instance has made a marker and read it back.
pub async fn is_marked(redis: &Redis) {
    until("there is a marker", async || !redis.get::<Vec<String>>("KEYS *:epoch").is_empty()).await;
    let reads = redis.calls("mget");
    until("it has been read", async || redis.calls("mget") > reads + 2).await;
}

fn has_lost(limiter: &Limiter) -> bool {
    limiter.health().problems().iter().any(|problem| problem.reason() == "store_lost")
}

#[tokio::test]
async fn every_instance_notices_a_restart_without_data() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    let fleet = [redis.limiter(), redis.limiter()];
    for limiter in &fleet {
        // A request for a blocked key that is free again has the instance read the marker before it goes on.
        limiter.block(&api(), &key(), HOUR).await.unwrap();
        redis.limiter().reset(&api(), &key()).await.unwrap();
        limiter.check(&api(), &key()).await.unwrap();
    }
    redis.restart();
    until("both have noticed", async || logs.count("reason=\"store_lost\"") == 2).await;
}

#[tokio::test]
async fn a_restart_with_its_data_is_no_loss() {
    let (mut redis, logs) = (Redis::durable(), Logs::capture());
    let limiter = redis.limiter();
    limiter.check(&api(), &key()).await.unwrap();
    is_marked(&redis).await;
    assert_eq!(redis.get::<i64>("PTTL rl:v1:{global}:epoch"), -1);
    redis.restart();
    is_marked(&redis).await;
    assert_eq!(logs.count("store_lost"), 0);
}

#[tokio::test]
async fn a_restart_from_an_older_snapshot_is_a_loss() {
    let mut redis = Redis::start();
    let limiter = redis.limiter();
    limiter.check(&api(), &key()).await.unwrap();
    is_marked(&redis).await;
    redis.run("SAVE");
    limiter.block(&api(), &key(), HOUR).await.unwrap();
    redis.restart();
    assert_eq!(redis.keys().len(), 1);
    until("it is noticed", async || has_lost(&limiter)).await;
    until("the block is back", async || {
        redis.limiter().peek(&api(), &key()).await.unwrap().blocked_for().is_some()
    })
    .await;
}

#[tokio::test]
async fn a_loss_on_any_shard_behind_a_proxy_is_noticed() {
    let proxy = Twemproxy::start();
    for shard in &proxy.shards {
        let limiter = patient().redis(proxy.url()).unwrap();
        limiter.check(&api(), &Key::id(shard.port)).await.unwrap();
        // Each round reads every marker, so after more reads than there are markers a second round has begun.
        let reads = shard.calls("mget");
        until("the markers are known", async || shard.calls("mget") > reads + 40).await;
        assert!(!has_lost(&limiter));
        shard.run("FLUSHALL");
        until("it is noticed", async || has_lost(&limiter)).await;
    }
}

#[tokio::test]
async fn a_blocked_key_never_passes_after_a_flush_and_its_block_comes_back_for_all() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    limiter.block(&api(), &key(), HOUR).await.unwrap();
    for _ in 0..3 {
        is_marked(&redis).await;
        clock.advance(ms(1000));
        redis.run("FLUSHALL");
        assert!(limiter.check(&api(), &key()).await.is_err() && has_lost(&limiter));
        assert!(redis.limiter_at(&clock).check(&api(), &key()).await.is_err());
    }
    redis.limiter_at(&clock).reset(&api(), &key()).await.unwrap();
    clock.advance(ms(100));
    limiter.check(&api(), &key()).await.unwrap();
}

#[tokio::test]
async fn an_eviction_is_a_loss_and_a_reset_on_such_a_server_still_holds() {
    let redis = Redis::with("maxmemory 100mb\nmaxmemory-policy volatile-random");
    let (limiter, lifted) = (redis.limiter(), Key::id("lifted"));
    for key in [&key(), &lifted] {
        limiter.block(&api(), key, HOUR).await.unwrap();
    }
    is_marked(&redis).await;
    // This evicts every key that has an expiry, and so leaves the marker.
    redis.run("CONFIG SET maxmemory 1");
    until("they are evicted", async || redis.keys().is_empty()).await;
    redis.run("CONFIG SET maxmemory 100mb");
    until("it is noticed", async || has_lost(&limiter)).await;
    until("the blocks are back", async || {
        redis.keys().iter().filter(|key| key.ends_with(":api:bill")).count() == 2
    })
    .await;
    has_caught_up(&limiter).await;

    // Nothing of the instance runs between the next eviction and the reset, which has a thread of its own.
    redis.run("SET victim 1 EX 100");
    let victim = redis.number("evicted_keys");
    let url = redis.url();
    let reset = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime
            .block_on(weir_tests::patient().redis(url).unwrap().reset(&api(), &Key::id("lifted")))
            .unwrap();
    };
    redis.run("PERSIST rl:v1:{id:alice}:api:bill");
    redis.run("PERSIST rl:v1:{id:lifted}:api:bill");
    redis.run("CONFIG SET maxmemory 1");
    weir_tests::block_until("another key is evicted", || redis.number("evicted_keys") > victim);
    redis.run("CONFIG SET maxmemory 100mb");
    std::thread::spawn(reset).join().unwrap();
    limiter.check(&api(), &lifted).await.unwrap();
    limiter.check(&api(), &key()).await.unwrap_err();
}
