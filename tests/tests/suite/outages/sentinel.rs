use tower_weir::{RedisConfig, StoreErrorKind};
use weir_tests::{Redis, Sentinels, free_port, until};

use super::{Traffic, hasty};

#[tokio::test]
async fn a_forced_failover_is_followed_while_the_old_primary_still_takes_writes() {
    let group = Sentinels::start();
    // Keeps the Sentinels from demoting it, so that no error ever tells of the failover.
    group.primary.run("ACL SETUSER default -slaveof -replicaof");
    let traffic = Traffic::running(&hasty(group.config())).await;
    until("the failover starts", async || group.sentinels[1].try_get::<()>("SENTINEL FAILOVER main").is_ok())
        .await;
    until("the new primary gets the calls", async || {
        group.replica.is_primary() && group.replica.script_calls() > 50
    })
    .await;
    assert!(group.primary.is_primary());
    traffic.recovers().await;
}

#[tokio::test]
async fn a_primary_killed() {
    let mut group = Sentinels::start();
    let traffic = Traffic::running(&hasty(group.config())).await;
    group.primary.process.kill();
    traffic.fails_with(&[StoreErrorKind::Connection]).await;
    traffic.recovers().await;
    assert!(group.replica.is_primary());
}

#[tokio::test]
async fn lost_sentinels_do_not_disturb_a_healthy_primary() {
    let mut group = Sentinels::start();
    group.sentinels[0].process.signal("STOP");
    group.sentinels[1].process.kill();
    let traffic = Traffic::running(&weir_tests::patient().redis(group.config()).unwrap()).await;
    group.sentinels[2].process.kill();
    traffic.is_served().await;
    assert!(traffic.state.unanswered.lock().is_empty());
    traffic.recovers().await;
}

#[tokio::test]
async fn an_unknown_master_is_reported() {
    let sentinel = Sentinels::watch(free_port(), free_port(), "");
    let limiter = hasty(RedisConfig::sentinel("mian", [sentinel.url()]));
    super::reports(&limiter, "No such master").await;
}

#[tokio::test]
async fn a_forced_failover_is_followed_after_the_sentinels_are_rebuilt() {
    let (primary, port) =
        (Redis::with("user default on nopass ~* &* +@all -slaveof -replicaof"), free_port());
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port));
    until("the replica is known", async || primary.number("connected_slaves") == 1.0).await;
    let old = Sentinels::watch(port, primary.port, "sentinel current-epoch 5\nsentinel config-epoch main 5");
    let traffic = Traffic::running(&hasty(RedisConfig::sentinel("main", [old.url()]))).await;
    drop(old);
    let new = Sentinels::watch(port, primary.port, "");
    let is_asked = async || new.get::<String>("CLIENT LIST").contains("cmd=sentinel");
    until("the new Sentinel is asked", is_asked).await;
    until("the failover starts", async || new.try_get::<()>("SENTINEL FAILOVER main").is_ok()).await;
    until("the new primary gets the calls", async || replica.is_primary() && replica.script_calls() > 50)
        .await;
    traffic.recovers().await;
}
