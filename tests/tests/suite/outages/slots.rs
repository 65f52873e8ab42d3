//! Slots through stalls, outages and failovers.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_weir::{FailurePolicy, Key, Limit, Limiter, Permit, Quota};
use weir_tests::{Cluster, Fault, Redis, Relay, block_until, ms, patient, until};

use super::hasty;
use crate::limiter::{key, remaining};

fn streams(timeout_ms: u64) -> Limit {
    Limit::new("streams", Quota::concurrent(3)).slot_timeout(ms(timeout_ms)).unwrap()
}

async fn take_all(limiter: &Limiter, limit: &Limit, key: &Key) -> Vec<Permit> {
    join_all((0..3).map(|_| limiter.acquire(limit, key))).await.into_iter().map(Result::unwrap).collect()
}

/// Waits for Redis's first answer, and says whether that grants a slot.
async fn redis_grants(limiter: &Limiter, limit: &Limit, key: &Key) -> bool {
    let (closed, mut granted) = (limit.clone().on_failure(FailurePolicy::Closed), false);
    until("Redis answers", async || {
        let result = limiter.acquire(&closed, key).await;
        granted = result.is_ok();
        result.err().is_none_or(|denied| denied.store_error().is_none())
    })
    .await;
    granted
}

#[tokio::test]
async fn a_busy_key_has_all_its_slots_again_after_a_stall() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::Delay(ms(2), ms(2)));
    let (limiter, limit) = (hasty(relay.url()), streams(3_600_000).on_failure(FailurePolicy::Closed));
    limiter.ping().await.unwrap();
    relay.set(Fault::Freeze);
    let (keeps, kept) = (Arc::new(AtomicBool::new(false)), Arc::new(parking_lot::Mutex::new(Vec::new())));
    for _ in 0..64 {
        let (limiter, limit, keeps, kept) = (limiter.clone(), limit.clone(), keeps.clone(), kept.clone());
        tokio::spawn(async move {
            loop {
                let permit = limiter.acquire(&limit, &key()).await;
                kept.lock().extend(permit.ok().filter(|_| keeps.load(Relaxed)));
                tokio::task::yield_now().await;
            }
        });
    }
    until("acquires have timed out", async || !limiter.health().is_ok()).await;
    relay.set(Fault::Delay(ms(2), ms(2)));
    keeps.store(true, Relaxed);
    until("three are in flight", async || kept.lock().len() == 3).await;
}

#[tokio::test]
async fn an_acquire_that_runs_after_its_caller_has_given_up_takes_nothing() {
    let redis = Redis::start();
    let (relay, limit) = (Relay::start(redis.port, Fault::None), streams(3_600_000));
    let limiter = hasty(relay.url());
    limiter.ping().await.unwrap();
    relay.set(Fault::Freeze);
    drop(take_all(&limiter, &limit, &key()).await);
    relay.set(Fault::None);
    until("nothing is pending", async || limiter.health().owed() == 0).await;
    assert_eq!(remaining(&redis.limiter(), &limit).await, 3);
}

#[tokio::test]
async fn slots_outlast_the_failover_of_their_shard() {
    let (mut cluster, limit) = (Cluster::start(true), streams(2000));
    let key = cluster.keys_on(0, 1).remove(0);
    let [holder, other] = [(); 2].map(|()| hasty(cluster.config()));
    until("both are connected", async || holder.ping().await.is_ok() && other.ping().await.is_ok()).await;
    let _streams = take_all(&holder, &limit, &key).await;
    block_until("the replica has the slots", || {
        cluster.nodes[3].keys().iter().any(|name| name.contains("streams"))
    });
    sleep(ms(300)).await;
    cluster.nodes[0].process.kill();
    assert!(!redis_grants(&other, &limit, &key).await);
}

#[tokio::test]
async fn slots_from_an_outage_are_stated_afterwards_and_freed_when_they_end() {
    let redis = Redis::start();
    for policy in [FailurePolicy::Local, FailurePolicy::Open] {
        let (relay, limit) = (Relay::start(redis.port, Fault::Down), streams(3_600_000).on_failure(policy));
        let (limiter, reader) = (hasty(relay.url()), redis.limiter());
        let mut streams = take_all(&limiter, &limit, &key()).await;
        streams.pop();
        relay.set(Fault::None);
        until("two are counted", async || remaining(&reader, &limit).await == 1).await;
        streams.clear();
        until("none is counted", async || remaining(&reader, &limit).await == 3).await;
    }
}

#[tokio::test]
async fn slots_stay_counted_when_a_reload_lowers_their_timeout() {
    let redis = Redis::start();
    let [holder, other] = [(); 2].map(|()| redis.limiter());
    let mut held = Vec::new();
    for timeout in [60_000, 60_000, 2000] {
        held.push(holder.acquire(&streams(timeout), &key()).await.unwrap());
    }
    sleep(ms(3000)).await;
    assert!(other.acquire(&streams(2000), &key()).await.is_err());
}

#[test]
fn after_a_flush_open_streams_keep_their_slots_until_the_process_ends() {
    let (redis, limit) = (Redis::start(), streams(3_600_000));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (limiter, ending) = (patient().redis(redis.url()).unwrap(), runtime());
    ending.block_on(async {
        std::mem::forget(take_all(&limiter, &limit, &key()).await);
        limiter.flush().await;
        let writes = redis.calls("set");
        until("they have been renewed", async || redis.calls("set") > writes + 3).await;
        assert_eq!(remaining(&limiter, &limit).await, 0);
    });
    drop(ending);
    runtime().block_on(async {
        let other = redis.limiter();
        until("they are free", async || remaining(&other, &limit).await == 3).await;
    });
}
