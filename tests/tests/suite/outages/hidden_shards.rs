//! One endpoint with shards behind it.

use futures_util::{StreamExt, stream};
use tower_weir::{Charge, DecidedBy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Logs, Twemproxy, patient};

/// 20 keys at 10/h, from 32 callers at once. Redis must decide every request.
async fn admitted(limiter: &Limiter) -> usize {
    let limit = &Limit::new("api", Quota::per_hour(10));
    let request = async |n: usize| limiter.check(limit, &Key::id(n % 20)).await;
    let results: Vec<_> = stream::iter(0..2000).map(request).buffer_unordered(32).collect().await;
    assert!(results.iter().flatten().all(|allowed| allowed.decided_by() == DecidedBy::Redis));
    results.iter().flatten().count()
}

#[tokio::test]
async fn a_server_that_keeps_slot_rules_is_found_out() {
    let node = Cluster::of_one_node("");
    assert_eq!(admitted(&node.limiter()).await, 200);
}

#[tokio::test]
async fn limits_on_two_slots_are_all_or_none_from_the_first_request() {
    let node = Cluster::of_one_node("");
    let limiter = node.limiter();
    let (wide, narrow) = (Limit::new("wide", Quota::per_hour(10)), Limit::new("narrow", Quota::per_hour(1)));
    let charges = || [Charge::new(&wide, &Key::id("a")), Charge::new(&narrow, &Key::id("b"))];
    assert_eq!(limiter.check_all(charges()).await.unwrap().decided_by(), DecidedBy::Redis);
    assert!(limiter.check_all(charges()).await.is_err());
    assert_eq!(limiter.peek(&wide, &Key::id("a")).await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn twemproxy_is_exact_when_it_is_declared() {
    let proxy = Twemproxy::start();
    let limiter = patient().redis(RedisConfig::url(proxy.url()).sharded()).unwrap();
    assert_eq!(admitted(&limiter).await, 200);
    assert!(proxy.shards.iter().all(|shard| !shard.keys().is_empty()));
    limiter.ping().await.unwrap();
}

#[tokio::test]
async fn twemproxy_is_exact_when_it_is_not() {
    let (proxy, logs) = (Twemproxy::start(), Logs::capture());
    assert_eq!(admitted(&patient().redis(proxy.url()).unwrap()).await, 200);

    // This is the first request of its limiter, so it is made before the shards are known.
    let (limiter, limit) = (patient().redis(proxy.url()).unwrap(), Limit::new("wide", Quota::per_hour(1)));
    limiter.check_all((0..16).map(|n| Charge::new(&limit, &Key::id(n)))).await.unwrap();
    for n in 0..16 {
        assert_eq!(limiter.peek(&limit, &Key::id(n)).await.unwrap().remaining(), 0);
    }
    assert_eq!(logs.count("WARN"), 0, "{}", logs.text());
}

#[tokio::test]
async fn usage_on_a_shard_that_is_unavailable_reaches_it_afterwards() {
    let mut proxy = Twemproxy::start();
    let (limiter, limit) = (patient().redis(proxy.url()).unwrap(), Limit::new("plan", Quota::per_month(10)));
    limiter.reserve(&limit, &Key::id("acme"), 2).await.unwrap();
    let shard = proxy.shards.iter_mut().find(|shard| !shard.keys().is_empty()).unwrap();
    shard.run("SAVE");
    shard.process.kill();
    weir_tests::until("the proxy has noticed", async || {
        limiter.peek(&limit, &Key::id("acme")).await.is_err()
    })
    .await;
    for _ in 0..7 {
        assert!(!limiter.check(&limit, &Key::id("acme")).await.unwrap().is_in_doubt());
    }
    shard.restart();
    weir_tests::until("nothing is pending", async || limiter.health().owed() == 0).await;
    assert_eq!(limiter.peek(&limit, &Key::id("acme")).await.unwrap().remaining(), 1);
}
