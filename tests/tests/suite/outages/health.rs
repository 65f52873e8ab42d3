use tower_weir::{Limiter, ServerState, StoreErrorKind};
use weir_tests::{Cluster, Redis, Sentinels, free_port, patient, until};

use super::{hasty, is_exact, limit};
use crate::limiter::key;

#[tokio::test]
async fn a_limiter_in_memory_is_well() {
    let limiter = Limiter::in_memory();
    limiter.ping().await.unwrap();
    limiter.flush().await;
    assert_eq!((limiter.health().to_string().as_str(), limiter.health().servers().len()), ("ok", 0));
}

#[tokio::test]
async fn a_redis_that_reads_and_refuses_writes_is_not_well() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    let replica = format!("REPLICAOF 127.0.0.1 {}", free_port());
    let faults = [
        (&*replica, "REPLICAOF NO ONE", StoreErrorKind::ReadOnly, "connect to the primary"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", StoreErrorKind::OutOfMemory, "raise maxmemory"),
    ];
    for (fault, cure, kind, fix) in faults {
        redis.run(fault);
        assert!(limiter.peek(&limit(), &key()).await.is_ok());
        assert_eq!(limiter.ping().await.unwrap_err().kind(), kind);
        let health = limiter.health();
        assert!(!health.is_ok() && health.to_string().contains(fix), "{health}");
        redis.run(cure);
        limiter.ping().await.unwrap();
        assert!(limiter.health().is_ok(), "{}", limiter.health());
    }
}

#[tokio::test]
async fn a_server_goes_from_untried_to_up_to_down_and_back() {
    let mut redis = Redis::start();
    let limiter = redis.limiter();
    let state = || limiter.health().servers()[0].state();
    assert_eq!((state(), limiter.health().is_ok()), (ServerState::Untried, true));
    limiter.ping().await.unwrap();
    assert_eq!(state(), ServerState::Up);

    redis.process.kill();
    until("it is down", async || limiter.ping().await.is_err() && state() == ServerState::Down).await;
    assert!(limiter.health().to_string().contains(&format!("127.0.0.1:{} is down", redis.port)));

    redis.restart();
    until("it is well again, with no request", async || limiter.health().is_ok()).await;
    assert_eq!(limiter.health().servers()[0].last_error().unwrap().kind(), StoreErrorKind::Connection);
}

#[tokio::test]
async fn a_ping_writes_on_every_primary_of_a_cluster() {
    let cluster = Cluster::start(false);
    let limiter = patient().redis(cluster.config()).unwrap();
    limiter.ping().await.unwrap();
    assert_eq!(limiter.health().servers().len(), 3);
    for node in &cluster.nodes {
        node.run("CONFIG SET maxmemory 1");
        let error = limiter.ping().await.unwrap_err();
        assert!(error.to_string().contains(&node.port.to_string()), "{error}");
        node.run("CONFIG SET maxmemory 0");
        limiter.ping().await.unwrap();
    }
}

#[tokio::test]
async fn a_primary_that_was_never_found_is_not_well() {
    let (primary, port) = (Redis::start(), free_port());
    let limiter = hasty(tower_weir::RedisConfig::sentinel("main", [format!("redis://127.0.0.1:{port}")]));
    assert!(limiter.ping().await.is_err() && !limiter.health().is_ok());
    let _sentinel = Sentinels::watch(port, primary.port, "");
    is_exact(&limiter).await;
    limiter.ping().await.unwrap();
    assert_eq!(limiter.health().servers()[0].name(), format!("127.0.0.1:{}", primary.port));
}
