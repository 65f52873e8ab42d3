//! What an instance knows of long quotas holds through an outage, and goes back to a Redis that has lost it.

use std::time::Duration;

use futures_util::future::join_all;
use tower_weir::{Key, Limit, Limiter, Quota, internal};
use weir_tests::{Fault, Logs, Redis, Relay, Sentinels, ms, patient, until};

use super::{has_caught_up, hasty, is_marked, knows_of_outage};
use crate::limiter::{burst, charge, key, used};

const HOUR: Duration = Duration::from_secs(3600);

fn plan(rate: &str) -> Limit {
    Limit::new("api", rate.parse().unwrap())
}

async fn is_blocked(limiter: &Limiter, limit: &Limit, key: &Key) -> bool {
    limiter.peek(limit, key).await.unwrap().blocked_for().is_some()
}

/// Waits until the instance has polled Redis a few more times.
async fn has_polled(redis: &Redis) {
    is_marked(redis).await;
    is_marked(redis).await;
}

#[tokio::test]
async fn a_day_that_is_used_up_stays_so_through_outages() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, limit) = (hasty(relay.url()), plan("10/day"));
    has_caught_up(&limiter).await;
    assert_eq!(burst(&limiter, &limit, &key(), 6).await, 6);
    for admitted in [4, 0, 0, 0] {
        relay.set(Fault::Down);
        knows_of_outage(&limiter).await;
        assert_eq!(burst(&limiter, &limit, &key(), 10).await, admitted);
        relay.set(Fault::None);
        has_caught_up(&limiter).await;
    }
    assert_eq!(used(&redis.limiter(), &limit).await, 10);
}

#[tokio::test]
async fn a_spent_month_and_an_override_come_back_to_an_empty_redis() {
    let mut redis = Redis::start();
    let (limiter, limit, barred) = (redis.limiter(), plan("5/month credits 3"), Key::id("barred"));
    assert_eq!(burst(&limiter, &limit, &key(), 10).await, 8);
    limiter.set_override(&limit, &barred, "0/month credits 0".parse().unwrap(), None).await.unwrap();
    is_marked(&redis).await;
    redis.restart();
    has_caught_up(&limiter).await;
    for key in [key(), barred.clone()] {
        assert_eq!(burst(&limiter, &limit, &key, 10).await, 0);
    }
    let newcomer = redis.limiter();
    until("the override is back", async || newcomer.overrides().await.unwrap().len() == 1).await;
    for key in [key(), barred] {
        assert_eq!(burst(&newcomer, &limit, &key, 10).await, 0);
    }
}

#[tokio::test]
async fn an_older_backup_is_reported_and_gets_the_usage_and_the_cleared_override() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    let (limiter, limit) = (redis.limiter(), plan("100/month"));
    charge(&limiter, &limit, 55).await.unwrap();
    limiter.set_override(&limit, &key(), Quota::per_month(500), None).await.unwrap();
    is_marked(&redis).await;
    redis.run("SAVE");
    charge(&limiter, &limit, 45).await.unwrap();
    limiter.clear_override(&limit, &key()).await.unwrap();
    is_marked(&redis).await;
    redis.restart();

    let newcomer = redis.limiter();
    until("it is restored", async || used(&newcomer, &limit).await == 100).await;
    until("the override is gone again", async || newcomer.overrides().await.unwrap().is_empty()).await;
    assert!(logs.count("store_lost") > 0);
}

#[tokio::test]
async fn a_replica_that_was_behind_is_reported_and_gets_the_usage() {
    let (mut group, logs) = (Sentinels::start(), Logs::capture());
    let (limiter, limit) = (hasty(group.config()), plan("100/month"));
    has_caught_up(&limiter).await;
    charge(&limiter, &limit, 70).await.unwrap();
    is_marked(&group.primary).await;
    // The replica cannot connect again once it is thrown off.
    group.primary.run("ACL SETUSER default -psync -sync");
    group.primary.run("CLIENT KILL TYPE replica");
    charge(&limiter, &limit, 30).await.unwrap();
    is_marked(&group.primary).await;
    group.primary.process.kill();
    until("the replica is promoted", async || group.replica.is_primary()).await;
    let reader = group.replica.limiter();
    until("it is restored", async || used(&reader, &limit).await == 100).await;
    assert!(logs.count("store_lost") > 0);
}

#[tokio::test]
async fn a_stock_redis_that_saves_and_starts_again_raises_no_alarm() {
    let (mut redis, logs) = (Redis::with("save 3600 1"), Logs::capture());
    let limiter = redis.limiter();
    charge(&limiter, &plan("5/month"), 1).await.unwrap();
    is_marked(&redis).await;
    redis.restart_cleanly();
    has_polled(&redis).await;
    assert_eq!(logs.count("store_lost"), 0, "{}", logs.text());
}

#[tokio::test]
async fn lifted_blocks_stay_lifted_among_thousands_when_redis_restarts() {
    for mut redis in [Redis::durable(), Redis::start()] {
        let (limiter, operator, limit) = (redis.limiter(), redis.limiter(), plan("5/min"));
        let keys = Vec::from_iter((0..4000).map(Key::id));
        for page in keys.chunks(500) {
            join_all(page.iter().map(|key| limiter.block(&limit, key, HOUR)))
                .await
                .into_iter()
                .for_each(Result::unwrap);
        }
        for key in &keys[..20] {
            operator.unblock(&limit, key).await.unwrap();
        }
        has_polled(&redis).await;
        redis.restart();
        let is_block = |name: &&String| name.contains(":api:");
        until("the other blocks are there", async || redis.keys().iter().filter(is_block).count() >= 3980)
            .await;
        has_polled(&redis).await;
        has_caught_up(&operator).await;
        let blocked = join_all(keys.iter().map(|key| is_blocked(&operator, &limit, key))).await;
        assert!(blocked[..20] == [false; 20] && blocked[20..] == [true; 3980]);
    }
}

#[tokio::test]
async fn a_block_that_is_lifted_while_an_instance_is_cut_off_stays_lifted() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, operator, limit) = (hasty(relay.url()), redis.limiter(), plan("5/min"));
    until("it is blocked", async || limiter.block(&limit, &key(), HOUR).await.is_ok()).await;
    is_marked(&redis).await;
    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    redis.run("FLUSHALL");
    operator.unblock(&limit, &key()).await.unwrap();
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    has_polled(&redis).await;
    assert!(!is_blocked(&operator, &limit, &key()).await);
    limiter.check(&limit, &key()).await.unwrap();
}

#[tokio::test]
async fn a_block_by_name_outlasts_a_snapshot_that_has_it_lifted() {
    let mut redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), plan("5/min"));
    internal::block_by_name(&limiter, &limit, &key(), HOUR).await.unwrap();
    limiter.unblock(&limit, &key()).await.unwrap();
    redis.run("SAVE");
    internal::block_by_name(&limiter, &limit, &key(), HOUR).await.unwrap();
    is_marked(&redis).await;
    redis.restart();
    let newcomer = redis.limiter();
    until("the block is back", async || {
        newcomer.overrides().await.unwrap();
        is_blocked(&newcomer, &limit, &key()).await
    })
    .await;
}

#[tokio::test]
async fn ten_thousand_blocks_are_restored_in_few_calls() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), plan("5/min"));
    let ends = std::time::UNIX_EPOCH.elapsed().unwrap() + HOUR;
    let value = format!(r#"{{"at_ms":1,"counters":[],"ends_ms":{},"lifted":false}}"#, ends.as_millis());
    let fields = String::from_iter((0..9999).map(|n| format!("\tblock id:{n} api\t{value}")));
    let words = format!("HSET\trl:v1:{{global}}:overrides\tversion\t1{fields}");
    redis::Cmd::new().arg(Vec::from_iter(words.split('\t'))).exec(&mut redis.connection().unwrap()).unwrap();
    limiter.overrides().await.unwrap();
    is_marked(&redis).await;

    let calls = redis.calls("eval");
    redis.run("FLUSHALL");
    until("they are back", async || redis.get::<u64>("HLEN rl:v1:{global}:overrides") == 10_000).await;
    assert!(redis.calls("eval") - calls < 200);
    redis.limiter().unblock(&limit, &Key::id(7)).await.unwrap();
    until("the lift is seen", async || limiter.check(&limit, &Key::id(7)).await.is_ok()).await;
}

#[tokio::test]
async fn a_key_that_was_reset_elsewhere_is_admitted_in_an_outage() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, limit) = (hasty(relay.url()), plan("5/month"));
    has_caught_up(&limiter).await;
    assert_eq!(burst(&limiter, &limit, &key(), 6).await, 5);
    let operator = patient().redis(redis.url()).unwrap();
    operator.reset(&limit, &key()).await.unwrap();
    drop(operator);
    has_polled(&redis).await;
    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    tokio::time::sleep(ms(100)).await;
    assert_eq!(burst(&limiter, &limit, &key(), 6).await, 5);
}
