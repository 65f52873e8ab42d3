use std::collections::HashMap;

use tower_weir::{
    ChangeError, FailurePolicy, Key, Limit, Limiter, Quota, RedisConfig, internal::block_by_name,
};
use weir_tests::{ALGORITHMS, Cluster, Redis, ms, patient, quota, until};

use super::{DAY, burst, charge, clock, key, remaining, says};

#[tokio::test]
async fn a_block_needs_no_count_and_the_longer_one_wins() {
    let (redis, clock) = (Redis::start(), clock());
    let quotas = ALGORITHMS.map(|algorithm| quota(algorithm, 5, 1000));
    for quota in quotas.into_iter().chain([Quota::per_month(5), Quota::concurrent(5)]) {
        for limiter in redis.both_stores(&clock) {
            let limit = Limit::new("a", quota);
            for time in [5000, 9000, 2000] {
                limiter.block(&limit, &key(), ms(time)).await.unwrap();
            }
            assert_eq!(
                charge(&limiter, &limit, 1).await.unwrap_err().retry_after(),
                Some(ms(9000)),
                "{quota}"
            );
            clock.advance(ms(9000));
            assert_eq!(remaining(&limiter, &limit).await, 5);

            limiter.block(&limit, &key(), ms(9000)).await.unwrap();
            limiter.reset(&limit, &key()).await.unwrap();
            charge(&limiter, &limit, 1).await.unwrap();
        }
    }
}

#[tokio::test]
async fn what_cannot_be_blocked_is_an_error() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("a", Quota::per_day(1)));
    let cases = [
        (limit.with_quota(Quota::unlimited()), 1000, "unlimited"),
        (limit.clone().leased().unwrap(), 1000, "leased"),
        (limit, 0, "1 ms to 366 days"),
    ];
    for (limit, time, words) in cases {
        let Err(ChangeError::Invalid(error)) = limiter.block(&limit, &key(), ms(time)).await else {
            panic!("{words}")
        };
        says(Err::<(), _>(error), &[words]);
    }
    assert!(redis.keys().is_empty());
}

async fn is_blocked(limiter: &Limiter, limit: &Limit) -> bool {
    let denied = limiter.check(limit, &key()).await.err();
    denied.is_some_and(|denied| denied.violated().any(|usage| usage.blocked_for().is_some()))
}

#[tokio::test]
async fn an_operators_block_holds_under_every_quota_until_any_instance_resets_it() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    let limit = |rate: &str| Limit::new("a", rate.parse().unwrap());
    let limits = ["5/min", "5/s burst 9", "5/month in Asia/Tokyo", "3 concurrent", "unlimited"].map(limit);
    let limits = [&limits[..], &[limit("900/h").leased().unwrap(), limit("5/h").per_instance()]].concat();
    for config in [RedisConfig::url(redis.url()), cluster.config()] {
        let [operator, server, other] = [(); 3].map(|()| patient().redis(config.clone()).unwrap());
        assert_eq!(burst(&server, &limits[5], &key(), 100).await, 100);
        for time in [DAY, 1000] {
            block_by_name(&operator, &limits[0], &key(), ms(time)).await.unwrap();
        }
        until("the block has arrived", async || is_blocked(&server, &limits[4]).await).await;
        for limit in &limits {
            assert!(is_blocked(&server, limit).await, "{limit:?}");
            assert!(server.peek(limit, &key()).await.unwrap().blocked_for() > Some(ms(DAY / 2)));
            server.check(limit, &Key::id("bob")).await.unwrap();
        }
        server.check(&Limit::new("b", Quota::per_day(1)), &key()).await.unwrap();
        other.reset(&limits[0], &key()).await.unwrap();
        until("it is lifted", async || !is_blocked(&server, &limits[4]).await).await;
    }
}

#[tokio::test]
async fn an_operators_block_outlasts_an_outage_and_an_empty_redis_and_ends_at_its_time() {
    let (mut redis, clock, limit) = (Redis::start(), clock(), Limit::new("a", Quota::per_day(9)));
    let server = redis.limiter_at(&clock);
    block_by_name(&server, &limit, &key(), ms(DAY)).await.unwrap();
    let stored = r#"{"at_ms":1790035200000,"counters":["9/d"],"ends_ms":1790121600000,"lifted":false}"#;
    let has_it = |redis: &Redis| {
        redis
            .get::<HashMap<String, String>>("HGETALL rl:v1:{global}:overrides")
            .get("block id:alice a")
            .is_some_and(|value| value == stored)
    };
    assert!(has_it(&redis));
    redis.process.kill();
    assert!(is_blocked(&server, &limit.clone().on_failure(FailurePolicy::Open)).await);
    redis.restart();
    until("it has been put back", async || has_it(&redis)).await;
    assert!(is_blocked(&server, &limit).await);
    clock.advance(ms(DAY));
    assert!(!is_blocked(&server, &limit).await);
}

fn login(rate: &str) -> Limit {
    Limit::new("login", rate.parse().unwrap()).block_for(ms(900_000)).unwrap()
}

#[tokio::test]
async fn six_correct_logins_at_once_leave_no_block() {
    let (redis, clock) = (Redis::start(), clock());
    for rate in [
        "5/15min",
        "5/15min sliding-log",
        "5/15min sliding-counter",
        "5/15min fixed-window",
        "5/15min token-bucket",
        "5/month",
    ] {
        for limiter in redis.both_stores(&clock) {
            let limit = login(rate);
            let mut open = Vec::new();
            for _ in 0..5 {
                open.push(limiter.reserve(&limit, &key(), 1).await.unwrap());
            }
            assert!(is_blocked(&limiter, &limit).await, "{rate}");
            for reservation in open {
                reservation.settle_and_wait(0).await.unwrap();
            }
            assert_eq!(remaining(&redis.limiter_at(&clock), &limit).await, 5, "{rate}");
            limiter.check(&limit, &key()).await.unwrap();
            limiter.reset(&limit, &key()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_refund_lifts_no_block_that_it_has_not_caused() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limit = login("5/15min");
        let blocked_for = async || limiter.peek(&limit, &key()).await.unwrap().blocked_for();
        let small = limiter.reserve(&limit, &key(), 1).await.unwrap();
        let large = limiter.reserve(&limit, &key(), 4).await.unwrap();
        charge(&limiter, &limit, 3).await.unwrap_err();
        limiter.block(&limit, &key(), ms(60_000)).await.unwrap();
        small.settle_and_wait(0).await.unwrap();
        assert_eq!(blocked_for().await, Some(ms(900_000)), "there is still no room for three");
        large.settle_and_wait(0).await.unwrap();
        assert_eq!(blocked_for().await, Some(ms(60_000)), "the operator's block stays");

        limiter.reset(&limit, &key()).await.unwrap();
        charge(&limiter, &limit, 5).await.unwrap();
        assert!(is_blocked(&limiter, &limit).await);
        limiter.refund([tower_weir::Charge::new(&limit, &key()).cost(5)]).await.unwrap();
        assert_eq!(blocked_for().await, Some(ms(900_000)), "that charge was not open");
    }
}

#[tokio::test]
async fn six_correct_logins_in_an_outage_leave_no_block() {
    let mut redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), login("5/15min"));
    redis.process.kill();
    let mut open = Vec::new();
    for _ in 0..5 {
        open.push(limiter.reserve(&limit, &key(), 1).await.unwrap());
    }
    assert!(is_blocked(&limiter, &limit).await);
    open.into_iter().for_each(|reservation| reservation.settle(0));
    limiter.check(&limit, &key()).await.unwrap();
}

#[tokio::test]
async fn a_block_holds_under_another_algorithm_or_period_until_it_ends_or_is_lifted() {
    let (redis, cluster, clock) = (Redis::start(), Cluster::start(false), clock());
    let on_cluster = patient().clock(clock.clone()).redis(cluster.config()).unwrap();
    for limiter in redis.both_stores(&clock).into_iter().chain([on_cluster]) {
        let others = ["5/day token-bucket", "5/h", "5/month", "5 concurrent"].map(login);
        for is_lifted in [true, false] {
            assert_eq!(burst(&limiter, &login("5/day"), &key(), 6).await, 5);
            clock.advance(ms(1000));
            for limit in &others[..if is_lifted { 1 } else { 4 }] {
                let denied = limiter.check(limit, &key()).await.unwrap_err();
                assert_eq!(denied.retry_after(), Some(ms(899_000)), "{limit:?}");
            }
            if is_lifted {
                limiter.unblock(&others[0], &key()).await.unwrap();
                // An instance that still has the old rules must not go on refusing the key.
                assert_eq!(limiter.peek(&login("5/day"), &key()).await.unwrap().blocked_for(), None);
            } else {
                clock.advance(ms(899_000));
            }
            limiter.check(&others[0], &key()).await.unwrap();
            limiter.reset(&login("5/day"), &key()).await.unwrap();
        }
    }
}
