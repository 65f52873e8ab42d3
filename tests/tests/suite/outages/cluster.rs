use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, FailurePolicy, Key, Limit, Limiter, Quota, StoreErrorKind::*};
use weir_tests::{ALGORITHMS, Cluster, Redis, ms, patient, quota, until};

use super::{Traffic, decides_exactly, hasty};
use crate::limiter::{DAY, clock};

/// Waits until the first shard's breaker is open, and checks that the other shards do not care.
async fn only_the_first_shard_is_down(limiter: &Limiter, keys: &[Vec<Key>; 3]) {
    until("the first shard fails", async || limiter.peek(&super::limit(), &keys[0][0]).await.is_err()).await;
    for shard in &keys[1..] {
        let decided = join_all(shard.iter().map(|key| decides_exactly(limiter, key))).await;
        assert!(decided.into_iter().all(|decided| decided));
    }
}

async fn loses_a_primary(signal: &str) {
    let cluster = Cluster::start(true);
    let keys = [0, 1, 2].map(|shard| cluster.keys_on(shard, 5));
    let limiter = Limiter::builder().timeout(ms(1000)).redis(cluster.config()).unwrap();
    let traffic = Traffic::running(&limiter).await;
    // Hold the failover back, so that the outage lasts as long as the test needs.
    cluster.nodes[3].run("CONFIG SET cluster-replica-no-failover yes");
    cluster.nodes[0].process.signal(signal);
    traffic.fails_with(&[Connection, Timeout]).await;
    only_the_first_shard_is_down(&limiter, &keys).await;
    cluster.nodes[3].run("CONFIG SET cluster-replica-no-failover no");
    traffic.recovers().await;
    assert!(cluster.nodes[3].is_primary());
}

#[tokio::test]
async fn a_primary_killed() {
    loses_a_primary("KILL").await;
}

#[tokio::test]
async fn a_primary_frozen() {
    loses_a_primary("STOP").await;
}

#[tokio::test]
async fn a_shard_that_comes_back_is_used_again() {
    let cluster = Cluster::start(false);
    let traffic = Traffic::running(&hasty(cluster.config())).await;
    cluster.nodes[1].run("CONFIG SET maxmemory 1");
    cluster.nodes[2].process.signal("STOP");
    traffic.fails_with(&[OutOfMemory]).await;
    traffic.fails_with(&[Timeout]).await;
    cluster.nodes[1].run("CONFIG SET maxmemory 0");
    cluster.nodes[2].process.signal("CONT");
    traffic.recovers().await;
}

#[tokio::test]
async fn down_at_start_up() {
    let cluster = Cluster::start(false);
    cluster.nodes.iter().for_each(|node| node.process.signal("STOP"));
    let traffic = Traffic::start(&hasty(cluster.config()));
    traffic.fails_with(&[Timeout]).await;
    cluster.nodes.iter().for_each(|node| node.process.signal("CONT"));
    traffic.recovers().await;
}

#[tokio::test]
async fn a_slot_migrated_under_load_keeps_its_count() {
    let cluster = Cluster::start(false);
    let (from, to, key) = (&cluster.nodes[0], &cluster.nodes[1], cluster.keys_on(0, 1).remove(0));
    let (slot, id) = (cluster.slot(&key), |node: &Redis| node.get::<String>("CLUSTER MYID"));
    let limits = [Algorithm::SlidingWindow, Algorithm::SlidingLog, Algorithm::FixedWindow].map(|algorithm| {
        Limit::new("moving", quota(algorithm, 10_000, 366 * DAY)).on_failure(FailurePolicy::Closed)
    });
    let limiter = patient().redis(cluster.config()).unwrap();

    // Requests of one key and of three, side by side, before, between and after each step.
    let load = async || {
        let requests = (0..120).map(|n| {
            let charges = limits.iter().enumerate().filter(move |(which, _)| n % 4 == *which || n % 4 == 3);
            limiter.check_all(charges.map(|(_, limit)| Charge::new(limit, &key)))
        });
        join_all(requests).await.into_iter().for_each(|result| drop(result.unwrap()));
    };
    load().await;
    let mut steps = vec![
        (to, format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from))),
        (from, format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to))),
        (to, "SCRIPT FLUSH".to_owned()),
    ];
    steps.extend(
        from.keys().iter().map(|name| (from, format!("MIGRATE 127.0.0.1 {} {name} 0 30000", to.port))),
    );
    steps.extend([to, from].map(|node| (node, format!("CLUSTER SETSLOT {slot} NODE {}", id(to)))));
    for (node, step) in &steps {
        tokio::join!(load(), async {
            tokio::task::yield_now().await;
            node.run(step);
        });
        load().await;
    }
    for limit in &limits {
        assert_eq!(
            limiter.peek(limit, &key).await.unwrap().remaining(),
            10_000 - 60 * (1 + 2 * steps.len() as u64)
        );
    }
    assert_eq!((from.keys().len(), to.keys().len()), (0, 3));
}

#[tokio::test]
async fn a_request_that_is_dropped_while_its_slot_is_moved_is_still_all_or_none() {
    let cluster = Cluster::start(false);
    let (from, to, key) = (&cluster.nodes[0], &cluster.nodes[1], cluster.keys_on(0, 1).remove(0));
    let (slot, id) = (cluster.slot(&key), |node: &Redis| node.get::<String>("CLUSTER MYID"));
    let limiter = patient().clock(clock()).redis(cluster.config()).unwrap();
    let (roomy, shut) = (Limit::new("roomy", Quota::per_day(10)), Limit::new("shut", Quota::per_day(0)));
    limiter.check(&roomy, &key).await.unwrap();
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));

    // The two keys must now go one by one. The second goes to a frozen node, so the request waits there.
    to.process.signal("STOP");
    let left = async || limiter.peek(&roomy, &key).await.unwrap().remaining();
    tokio::select! {
        _ = limiter.check_all([Charge::new(&roomy, &key), Charge::new(&shut, &key)]) => panic!("it did not wait"),
        () = until("the first limit is charged", async || left().await == 8) => {}
    }
    to.process.signal("CONT");
    until("the charge is given back", async || left().await == 9).await;
}

#[tokio::test]
async fn limits_across_slots_are_all_or_none() {
    let cluster = Cluster::start(false);
    let limiter = patient().clock(clock()).redis(cluster.config()).unwrap();
    let [tenant, user, ip] = [0, 1, 2].map(|shard| cluster.keys_on(shard, 1).remove(0));
    for algorithm in ALGORITHMS {
        let wide = Limit::new("wide", quota(algorithm, 100, DAY));
        let narrow = Limit::new(format!("narrow-{algorithm}"), Quota::per_day(10));
        let charges = || [Charge::new(&wide, &tenant), Charge::new(&narrow, &user), Charge::new(&wide, &ip)];
        let results = join_all((0..31).map(|_| limiter.check_all(charges()))).await;
        assert_eq!(results.iter().flatten().count(), 10);
        for key in [&tenant, &ip] {
            assert_eq!(limiter.peek(&wide, key).await.unwrap().remaining(), 90, "{algorithm}");
        }
    }
}

#[tokio::test]
async fn odd_identities_find_their_slots() {
    let cluster = Cluster::start(false);
    let limiter = patient().redis(cluster.config()).unwrap();
    let limits =
        ["one", "{two}"].map(|name| Limit::new(name, Quota::per_day(1)).on_failure(FailurePolicy::Closed));
    for key in crate::limiter::odd_keys() {
        limiter.check_all(limits.iter().map(|limit| Charge::new(limit, &key))).await.unwrap();
    }
    assert!(
        cluster.nodes.iter().all(|node| node.info("errorstat_MOVED").is_none() && !node.keys().is_empty())
    );
}

#[tokio::test]
async fn the_url_of_one_node_is_enough_to_follow_the_cluster() {
    let cluster = Cluster::start(false);
    let limiter = cluster.nodes[0].limiter();
    let keys = Vec::from_iter((0..3).flat_map(|shard| cluster.keys_on(shard, 7)));
    let decided =
        futures_util::future::join_all(keys.iter().map(|key| super::decides_exactly(&limiter, key)));
    assert_eq!(decided.await, [true; 21]);
}

#[tokio::test]
async fn the_wrong_kind_of_server_says_so() {
    use tower_weir::deadpool_redis::{Manager, Pool};

    let (cluster, single, logs) = (Cluster::start(false), Redis::start(), weir_tests::Logs::capture());
    let pool = Pool::builder(Manager::new(cluster.nodes[0].url()).unwrap()).build().unwrap();
    let limiter = weir_tests::patient().redis(pool).unwrap();
    let error = limiter.peek(&super::limit(), &cluster.keys_on(1, 1)[0]).await.unwrap_err();
    assert!(error.to_string().contains("RedisConfig::cluster"), "{error}");
    assert!(logs.text().lines().any(|line| line.contains("ERROR") && line.contains("RedisConfig::cluster")));

    let limiter = hasty(tower_weir::RedisConfig::cluster([single.url()]));
    super::reports(&limiter, "cluster support disabled").await;
}
