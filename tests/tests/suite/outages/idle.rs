//! An instance without traffic sends Redis few commands, and still obeys a new block.

use std::time::Duration;

use tokio::time::sleep;
use tower_weir::{Limit, Quota, RedisConfig, internal};
use weir_tests::{Cluster, Redis, ms, patient};

use crate::limiter::key;

async fn is_quiet(redis: &Redis, config: impl Into<RedisConfig> + Clone) {
    let (limiter, limit) =
        (patient().redis(config.clone()).unwrap(), Limit::new("api", Quota::per_month(10)));
    limiter.check(&limit, &key()).await.unwrap();
    sleep(ms(12_000)).await;
    let before = redis.number("total_commands_processed");
    sleep(ms(10_000)).await;
    let commands = redis.number("total_commands_processed") - before;
    assert!(commands <= 20.0, "{commands} commands: {}", redis.get::<String>("INFO commandstats"));

    let operator = patient().redis(config).unwrap();
    internal::block_by_name(&operator, &limit, &key(), Duration::from_secs(3600)).await.unwrap();
    limiter.check(&limit, &key()).await.unwrap_err();
}

#[tokio::test]
async fn an_idle_instance_is_quiet_on_one_server_and_on_a_cluster() {
    let (redis, node) = (Redis::start(), Cluster::of_one_node(""));
    tokio::join!(is_quiet(&redis, redis.url()), is_quiet(&node, RedisConfig::cluster([node.url()])));
}
