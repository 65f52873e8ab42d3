//! A billing period holds what its callers were served, whatever becomes of a call or its reply.

use futures_util::future::join_all;
use tower_weir::{Charge, FailurePolicy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Fault, Logs, Redis, Relay, Sentinels, Twemproxy, ms, patient, until};

use super::{has_caught_up, hasty, knows_of_outage};
use crate::limiter::{key, used};

fn month() -> Limit {
    Limit::new("tokens", Quota::per_month(1_000_000))
}

/// An instance that has a working connection through the relay.
async fn connected(relay: &Relay) -> Limiter {
    let limiter = hasty(relay.url());
    until("Redis answers", async || limiter.peek(&month(), &key()).await.is_ok()).await;
    limiter
}

async fn used_by_all(limiter: &Limiter, keys: &[Key]) -> Vec<u64> {
    let limit = month();
    let usages = join_all(keys.iter().map(|key| limiter.peek(&limit, key))).await;
    usages.into_iter().map(|usage| usage.unwrap().used()).collect()
}

/// Makes requests on many keys while the relay goes through each fault in turn.
async fn is_exact_behind(relay: Relay, direct: impl Into<RedisConfig>, login: &str) {
    let logs = Logs::capture();
    let limiter = hasty(relay.url().replace("//", &format!("//{login}")));
    let keys = Vec::from_iter((0..50).map(Key::id));
    let limit = month();
    let faults =
        [Fault::None, Fault::Cut, Fault::Down, Fault::None, Fault::Silence, Fault::None, Fault::Freeze];
    for fault in faults.repeat(2) {
        if fault == Fault::None {
            relay.set(fault);
            has_caught_up(&limiter).await;
        }
        relay.set(fault);
        for reservation in join_all(keys.iter().map(|key| limiter.reserve(&limit, key, 10))).await {
            reservation.unwrap().settle(3);
        }
    }
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(used_by_all(&patient().redis(direct).unwrap(), &keys).await, [3 * 14; 50]);
    assert_eq!(logs.count("settlement_lost"), 0, "{}", logs.text());
}

#[tokio::test]
async fn lost_calls_and_replies_change_no_unit_under_the_minimal_acl() {
    let redis = Redis::start();
    redis.run("ACL SETUSER weir on >secret ~rl:* +evalsha +eval +time +mget +exists +set +del +ping +info");
    is_exact_behind(Relay::start(redis.port, Fault::None), redis.url(), "weir:secret@").await;
}

#[tokio::test]
async fn lost_calls_and_replies_change_no_unit_behind_twemproxy() {
    let proxy = Twemproxy::start();
    is_exact_behind(Relay::start(proxy.port, Fault::None), proxy.url(), "").await;
}

#[tokio::test]
async fn a_clean_restart_during_catch_up_loses_nothing() {
    let (mut redis, logs) = (Redis::durable(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = connected(&relay).await;
    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    let keys = Vec::from_iter((0..5000).map(Key::id));
    for key in &keys {
        limiter.check(&month(), key).await.unwrap();
    }
    relay.set(Fault::Trickle(ms(2)));
    until("it is catching up", async || redis.get::<u64>("DBSIZE") > 500).await;
    redis.restart_cleanly();
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(used_by_all(&redis.limiter(), &keys).await, [1; 5000]);
    assert_eq!(logs.count("settlement_lost") + logs.count("store_lost"), 0, "{}", logs.text());
}

#[tokio::test]
async fn a_freeze_during_catch_up_raises_no_alarm() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::Down);
    let limiter = hasty(relay.url());
    knows_of_outage(&limiter).await;
    let keys = Vec::from_iter((0..3000).map(Key::id));
    for key in &keys {
        limiter.check(&month(), key).await.unwrap();
    }
    relay.set(Fault::Trickle(ms(2)));
    until("it is catching up", async || redis.get::<u64>("DBSIZE") > 100).await;
    relay.set(Fault::Freeze);
    tokio::time::sleep(ms(2000)).await;
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(used_by_all(&redis.limiter(), &keys).await, [1; 3000]);
    assert_eq!(logs.count("settlement_lost"), 0, "{}", logs.text());
}

#[tokio::test]
async fn requests_that_die_with_a_frozen_redis_are_billed() {
    let mut redis = Redis::durable();
    let limiter = hasty(redis.url());
    has_caught_up(&limiter).await;
    redis.process.signal("STOP");
    assert_eq!(crate::limiter::burst(&limiter, &month(), &key(), 20).await, 20);
    redis.restart();
    has_caught_up(&limiter).await;
    assert_eq!(used(&redis.limiter(), &month()).await, 20);
}

#[tokio::test]
async fn an_estimate_that_timed_out_is_settled_and_its_credits_come_back() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = connected(&relay).await;
    let prepaid = Limit::new("prepaid", "0/month credits 5".parse().unwrap());
    relay.set(Fault::Freeze);
    let (limit, key) = (month(), key());
    let (large, failed) =
        tokio::join!(limiter.reserve(&limit, &key, 100_000), limiter.reserve(&prepaid, &key, 1));
    large.unwrap().settle(500);
    failed.unwrap().refund();
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(used(&redis.limiter(), &limit).await, 500);
    assert_eq!(redis.limiter().peek(&prepaid, &key).await.unwrap().credits(), 5);
}

#[tokio::test]
async fn a_request_that_fails_closed_is_not_billed() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, limit) = (connected(&relay).await, month().on_failure(FailurePolicy::Closed));
    let mut served = 0;
    for fault in [Fault::None, Fault::Freeze].repeat(3) {
        relay.set(fault);
        served += crate::limiter::burst(&limiter, &limit, &key(), 10).await as u64;
        relay.set(Fault::None);
        has_caught_up(&limiter).await;
    }
    assert!(served <= 30);
    assert_eq!(used(&redis.limiter(), &limit).await, served);
}

#[tokio::test]
async fn an_extension_whose_reply_is_lost_counts_once() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = connected(&relay).await;
    let reservation = limiter.reserve(&month(), &key(), 50).await.unwrap();
    for fault in [Fault::Cut, Fault::None, Fault::None] {
        relay.set(fault);
        reservation.extend(50).await.unwrap();
    }
    reservation.settle(200);
    has_caught_up(&limiter).await;
    assert_eq!(used(&redis.limiter(), &month()).await, 200);
}

#[tokio::test]
async fn a_refund_counts_while_its_charge_is_being_sent_again() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = connected(&relay).await;
    let limit = Limit::new("tokens", Quota::per_month(5));
    redis.limiter().record([Charge::new(&limit, &key()).cost(5)]).await.unwrap();
    // Redis denies the request, and the local policy admits it. Its units then go to Redis in a call of their own.
    relay.set(Fault::Cut);
    let reservation = limiter.reserve(&limit, &key(), 1).await.unwrap();
    relay.set(Fault::Delay(ms(100), ms(0)));
    let reader = redis.limiter();
    until("Redis has the units", async || used(&reader, &limit).await == 6).await;
    reservation.refund();
    has_caught_up(&limiter).await;
    assert_eq!(used(&reader, &limit).await, 5);
}

#[tokio::test]
async fn settle_and_wait_on_a_reservation_from_an_outage_waits_for_redis() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::Down);
    let limiter = hasty(relay.url());
    knows_of_outage(&limiter).await;
    let reserve = async || limiter.reserve(&month(), &key(), 50).await.unwrap();
    let (first, second) = (reserve().await, reserve().await);
    first.settle_and_wait(20).await.unwrap_err();
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(second.settle_and_wait(10).await.unwrap()[0].used(), 30);
}

#[tokio::test]
async fn a_hosts_refusal_of_a_call_loses_nothing() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = connected(&relay).await;
    relay.set(Fault::Refuse("ERR max requests limit exceeded. Limit: 500000, Usage: 500000."));
    for _ in 0..5 {
        assert!(!limiter.check(&month(), &key()).await.unwrap().is_in_doubt());
    }
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!((used(&redis.limiter(), &month()).await, logs.count("settlement_lost")), (5, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_that_move_under_load_keep_every_unit() {
    let cluster = Cluster::start(false);
    let (limiter, keys) = (hasty(cluster.config()), cluster.keys_on(0, 8));
    let slots = std::collections::BTreeSet::from_iter(keys.iter().map(|key| cluster.slot(key)));
    let mut rounds = 0;
    let cluster = std::sync::Arc::new(cluster);
    let moved = cluster.clone();
    let moving = tokio::task::spawn_blocking(move || {
        for (from, to) in [(0, 1), (1, 2), (2, 0)] {
            slots.iter().for_each(|slot| moved.move_slot(*slot, from, to));
        }
    });
    while !moving.is_finished() {
        let limit = month();
        for reservation in join_all(keys.iter().map(|key| limiter.reserve(&limit, key, 10))).await {
            reservation.unwrap().settle(3);
        }
        rounds += 1;
    }
    moving.await.unwrap();
    has_caught_up(&limiter).await;
    assert_eq!(used_by_all(&patient().redis(cluster.config()).unwrap(), &keys).await, [3 * rounds; 8]);
}

#[tokio::test]
async fn a_sentinel_failover_with_calls_in_flight_keeps_every_unit() {
    let mut group = Sentinels::start();
    let limiter = hasty(group.config());
    has_caught_up(&limiter).await;
    assert_eq!(crate::limiter::burst(&limiter, &month(), &key(), 10).await, 10);
    super::is_marked(&group.primary).await;
    group.primary.run("CLIENT PAUSE 60000 WRITE");
    let written = group.primary.number("master_repl_offset");
    until("the replica has it all", async || group.replica.number("slave_repl_offset") >= written).await;
    assert_eq!(crate::limiter::burst(&limiter, &month(), &key(), 10).await, 10);
    group.primary.process.kill();
    until("the replica is promoted", async || group.replica.is_primary()).await;
    has_caught_up(&limiter).await;
    assert_eq!(used(&group.replica.limiter(), &month()).await, 20);
}

#[tokio::test]
async fn only_billing_periods_leave_receipts_and_one_server_needs_few() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    let receipts = || redis.get::<Vec<String>>("KEYS *:receipt=*");
    limiter.check(&Limit::new("api", Quota::per_day(10)), &key()).await.unwrap();
    assert_eq!(receipts().len(), 0);
    for key in (0..100).map(Key::id) {
        limiter.check(&month(), &key).await.unwrap();
    }
    let [receipt] = &receipts()[..] else { panic!("{:?}", receipts()) };
    assert!((1..=3600).contains(&redis.get::<i64>(&format!("TTL {receipt}"))));
}
