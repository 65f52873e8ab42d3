//! Live overrides.

use tower_weir::{ChangeError, Key, Limit, Limiter, Quota, RateLimitLayer, RedisConfig, Rule};
use weir_tests::{Cluster, Logs, Redis, Sentinels, ms, patient, until};

use super::{DAY, burst, clock, key};
use crate::web::{budget, echo};

fn api() -> Limit {
    Limit::new("api", Quota::per_day(3))
}

fn instance(redis: impl Into<RedisConfig>) -> Limiter {
    patient().redis(redis).unwrap()
}

/// Waits until the limiter's own polling has brought it this quota.
async fn learns(limiter: &Limiter, per_day: u32) {
    until("the override has arrived", async || {
        let usage = limiter.peek(&api(), &key()).await;
        usage.is_ok_and(|usage| usage.limit().quota() == Quota::per_day(per_day))
    })
    .await;
}

async fn reaches_another_instance(redis: RedisConfig) {
    let (operator, server) = (instance(redis.clone()), instance(redis.clone()));
    assert_eq!(burst(&server, &api(), &key(), 10).await, 3);
    operator.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap();
    learns(&server, 8).await;
    assert_eq!(burst(&server, &api(), &key(), 10).await, 5);
    assert_eq!(burst(&server, &api(), &Key::id("bob"), 10).await, 3);

    let restarted = instance(redis);
    assert_eq!(restarted.overrides().await.unwrap()[0].quota(), Quota::per_day(8));
    assert!(restarted.clear_override(&api(), &key()).await.unwrap());
    assert!(!restarted.clear_override(&api(), &key()).await.unwrap());
    learns(&server, 3).await;
}

#[tokio::test]
async fn an_override_reaches_another_instance_and_keeps_the_usage() {
    let (redis, group, cluster) = (Redis::start(), Sentinels::start(), Cluster::start(false));
    for config in [RedisConfig::url(redis.url()), group.config(), cluster.config()] {
        reaches_another_instance(config).await;
    }
}

#[tokio::test]
async fn an_override_ends_at_its_time_and_leaves_no_debt() {
    let (redis, clock) = (Redis::start(), clock());
    let builder = || patient().clock(clock.clone());
    let limit = Limit::new("api", "1/10min burst 5".parse().unwrap());
    for limiter in [builder().in_memory(), builder().redis(redis.url()).unwrap()] {
        let raised = limit.quota().token_bucket(200).unwrap();
        limiter.set_override(&limit, &key(), raised, Some(ms(60_000))).await.unwrap();
        assert_eq!(burst(&limiter, &limit, &key(), 150).await, 150);
        clock.advance(ms(60_000));
        assert_eq!(limiter.overrides().await.unwrap(), []);
        let denied = limiter.check(&limit, &key()).await.unwrap_err();
        assert_eq!(denied.retry_after(), Some(ms(540_000)));
    }
}

#[tokio::test]
async fn an_override_wins_over_every_other_quota() {
    let limiter = patient().in_memory();
    let rule = Rule::from(api()).key(key());
    let rules =
        [rule.clone().quota_for(key(), Quota::per_day(20)), rule.quota_fn(|_| Some(Quota::unlimited()))];
    for rule in rules {
        limiter.set_override(&api(), &key(), Quota::per_day(2), None).await.unwrap();
        limiter.reset(&api(), &key()).await.unwrap();
        let app = echo().layer(RateLimitLayer::new(limiter.clone(), rule));
        assert_eq!(budget(&app, "/", &[]).await, 2);
        limiter.set_override(&api(), &key(), Quota::unlimited(), None).await.unwrap();
        assert_eq!(budget(&app, "/", &[]).await, 50);
    }
}

#[tokio::test]
async fn overrides_outlast_an_outage_and_are_put_back_if_redis_comes_back_empty() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    let limiter = instance(RedisConfig::url(redis.url()));
    limiter.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap();
    crate::outages::is_marked(&redis).await;
    redis.process.kill();
    until("a poll has failed", async || logs.count("cannot read the live overrides") > 0).await;
    assert_eq!(burst(&limiter, &api().on_failure(tower_weir::FailurePolicy::Local), &key(), 10).await, 8);

    redis.restart();
    until("it is back", async || redis.limiter().overrides().await.unwrap().len() == 1).await;
    assert_eq!(logs.count("they are put back"), 1);
}

#[tokio::test]
async fn overrides_follow_a_failover() {
    let mut group = Sentinels::start();
    let limiter = instance(group.config());
    limiter.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap();
    until("the replica has it", async || !group.replica.keys().is_empty()).await;
    group.primary.process.kill();
    let operator = instance(group.config());
    let set = async || operator.set_override(&api(), &key(), Quota::per_day(9), None).await.is_ok();
    until("the new primary takes an override", set).await;
    learns(&limiter, 9).await;
}

#[tokio::test]
async fn the_stored_form_is_read_and_written_as_the_manual_says() {
    let (redis, clock, name) = (Redis::start(), clock(), "rl:v1:{global}:overrides");
    let limiter = patient().clock(clock.clone()).redis(redis.url()).unwrap();
    let limit = Limit::new("a b", Quota::per_day(3));
    limiter.set_override(&limit, &key(), "10/s burst 20".parse().unwrap(), Some(ms(DAY))).await.unwrap();
    let mut fields: std::collections::BTreeMap<String, String> = redis.get(&format!("HGETALL {name}"));
    assert!(fields.remove("version").is_some());
    let value = r#"{"at_ms":1790035200000,"ends_ms":1790121600000,"quota":"10/s burst 20"}"#;
    assert_eq!(Vec::from_iter(fields), [("id:alice a b".to_owned(), value.to_owned())]);

    // A later release may add to the value, and a stranger may write anything.
    let fields =
        [["id:bob api", r#"{"ends_ms":null,"quota":"7/day","by":"x"}"#], ["junk", "{"], ["version", "2"]];
    redis::cmd("HSET").arg(name).arg(fields.concat()).exec(&mut redis.connection().unwrap()).unwrap();
    assert_eq!(limiter.overrides().await.unwrap().len(), 2);
    assert_eq!(burst(&limiter, &api(), &Key::id("bob"), 10).await, 7);

    clock.advance(ms(2 * DAY));
    limiter.set_override(&api(), &key(), Quota::per_day(1), None).await.unwrap();
    assert!(!redis.get::<Vec<String>>(&format!("HKEYS {name}")).contains(&"id:alice a b".to_owned()));
}

#[tokio::test]
async fn switched_off_nothing_is_read_and_setting_one_names_the_switch() {
    let redis = Redis::start();
    redis.limiter().set_override(&api(), &key(), Quota::per_day(9), None).await.unwrap();
    let reads = redis.calls("hget");
    let limiter = patient().without_live_overrides().redis(redis.url()).unwrap();
    let error = limiter.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap_err();
    assert!(matches!(error, ChangeError::Invalid(_)) && error.to_string().contains("overrides = false"));
    assert_eq!(burst(&limiter, &api(), &key(), 10).await, 3);
    assert_eq!(redis.calls("hget"), reads);
}

#[tokio::test]
async fn the_manuals_acl_is_enough_and_its_lack_gets_the_fix() {
    let acl = |page: &str| {
        Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("ACL SETUSER weir "))).join(" ")
    };
    let redis = Redis::start();
    redis.run(&format!("ACL SETUSER weir {}", acl(include_str!("../../../../docs/reference/redis.md"))));
    let config = RedisConfig::url(redis.url()).username("weir").password("PASSWORD");
    let (plain, limiter) = (patient().redis(config.clone()).unwrap(), instance(config));
    let top = async || plain.top([api()], |limit, _| limit.quota(), |_| {}).await;
    assert!(top().await.unwrap_err().to_string().contains("+scan"));
    assert_eq!(limiter.overrides().await.unwrap(), []);
    redis.limiter().set_override(&api(), &Key::id("other"), Quota::per_day(8), None).await.unwrap();
    assert!(limiter.overrides().await.unwrap_err().to_string().contains("+hgetall"));
    assert_eq!(burst(&limiter, &api(), &key(), 10).await, 3);

    redis.run(&format!("ACL SETUSER weir {}", acl(include_str!("../../../../docs/reference/commands.md"))));
    limiter.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap();
    assert_eq!(top().await.unwrap()[0].keys, 1);
}

#[tokio::test]
async fn overrides_work_while_their_slot_is_being_moved() {
    let cluster = weir_tests::Cluster::start(false);
    let (slot, id) = (cluster.slot(&Key::global()), |node: &Redis| node.get::<String>("CLUSTER MYID"));
    let (from, to) = (&cluster.nodes[slot * 3 / 16384], &cluster.nodes[(slot * 3 / 16384 + 1) % 3]);
    let (operator, server) = (instance(cluster.config()), instance(cluster.nodes[0].url()));
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    operator.set_override(&api(), &key(), Quota::per_day(8), None).await.unwrap();
    assert_eq!(to.keys(), ["rl:v1:{global}:overrides"]);
    assert_eq!(server.overrides().await.unwrap().len(), 1);
    cluster
        .nodes
        .iter()
        .for_each(|node| _ = node.try_get::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))));
    assert!(operator.clear_override(&api(), &key()).await.unwrap());
}

#[tokio::test]
async fn an_override_that_version_2_stored_is_read_as_it_was_given_and_later_removed() {
    const HASH: &str = "rl:v1:{global}:overrides";
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let value = format!(
        r#"{{"ends_ms":{},"quota":"10/year in Asia/Tokyo","quota2":"10/year"}}"#,
        super::START + 1000
    );
    let fields = [("id:alice api", value.as_str()), ("version", "1")];
    redis::cmd("HSET").arg(HASH).arg(&fields).exec(&mut redis.connection().unwrap()).unwrap();
    assert_eq!(limiter.overrides().await.unwrap()[0].quota(), Quota::per_year(10));

    clock.set(ms(super::START + 800 * 86_400_000));
    limiter
        .set_override(&Limit::new("other", Quota::per_day(1)), &key(), Quota::per_day(2), None)
        .await
        .unwrap();
    assert!(!redis.get::<Vec<String>>(&format!("HKEYS {HASH}")).contains(&"id:alice api".to_owned()));
}

#[tokio::test]
async fn an_extension_follows_the_callers_own_quotas_once_an_override_has_ended() {
    let clock = clock();
    let limiter = Limiter::builder().clock(clock.clone()).in_memory();
    let [wide, narrow] = [100, 10].map(|limit| Limit::new("api", Quota::per_hour(limit)));
    limiter.set_override(&wide, &key(), Quota::per_hour(1000), Some(ms(1000))).await.unwrap();
    let charges = [&wide, &narrow].map(|limit| tower_weir::Charge::new(limit, &key()));
    let reservation = limiter.reserve_all(charges).await.unwrap();
    assert_eq!(reservation.extend(1).await.unwrap()[0].remaining(), 997);

    clock.advance(ms(1000));
    assert_eq!(reservation.extend(1).await.unwrap()[0].remaining(), 6);
}
