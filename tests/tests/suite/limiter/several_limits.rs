use futures_util::{FutureExt, future::join_all};
use tower_weir::{Algorithm, Charge, DecidedBy, FailurePolicy, Key, Limit, Quota};
use weir_tests::{ALGORITHMS, Cluster, Redis, ms, patient, quota, until};

use super::{DAY, clock, key, remaining};
use crate::outages::without_redis;

#[tokio::test]
async fn a_denied_request_charges_no_other_limit() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        for algorithm in ALGORITHMS {
            let short = Limit::new("short", quota(algorithm, 10, 60_000));
            let long = Limit::new("long", quota(algorithm, 30, 1_800_000));
            let check = |_| limiter.check_all([Charge::new(&long, &key()), Charge::new(&short, &key())]);
            let results = join_all((0..31).map(check)).await;
            assert_eq!(results.iter().flatten().count(), 10);
            assert_eq!(remaining(&limiter, &long).await, 20);
            let denied = results[30].as_ref().unwrap_err();
            assert_eq!(Vec::from_iter(denied.violated().map(|usage| usage.limit().name())), ["short"]);
        }
    }
}

#[tokio::test]
async fn tenant_user_and_ip_take_one_round_trip_and_report_the_longest_wait() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let charges = [
        Charge::new(&Limit::new("burst", Quota::per_second(2)), &Key::ip([203, 0, 113, 7])),
        Charge::new(&Limit::new("sustained", Quota::per_minute(2)), &key()),
        Charge::new(&Limit::new("daily", Quota::per_day(9)), &Key::id("acme")),
    ];
    limiter.check_all(charges.clone()).await.unwrap();
    let before = redis.decision_calls();
    assert_eq!(limiter.check_all(charges.clone()).await.unwrap().usages().count(), 3);
    assert_eq!(redis.decision_calls() - before, 1);
    let denied = limiter.check_all(charges).await.unwrap_err();
    assert_eq!((denied.violated().count(), denied.retry_after()), (2, Some(ms(60_000))));
    assert!(denied.to_string().contains("sustained"));
}

#[tokio::test]
async fn two_charges_on_one_counter_add_up() {
    let (redis, limit) = (Redis::start(), Limit::new("rows", Quota::per_day(10)));
    for limiter in redis.both_stores(&clock()) {
        let twice = |cost| limiter.check_all([(); 2].map(|()| Charge::new(&limit, &key()).cost(cost)));
        assert!(twice(6).await.is_err());
        assert_eq!(twice(4).await.unwrap().remaining(), Some(2));
    }
}

#[tokio::test]
async fn thousands_of_limits_on_one_request_are_still_all_or_none() {
    let (redis, limit) = (Redis::start(), Limit::new("each", Quota::per_day(1)));
    let limiter = redis.limiter();
    let all = || limiter.check_all((0..9000).map(|n| Charge::new(&limit, &Key::id(n))));
    limiter.check(&limit, &Key::id(8999)).await.unwrap();
    assert_eq!(all().await.unwrap_err().violated().count(), 1);
    limiter.reset(&limit, &Key::id(8999)).await.unwrap();
    assert_eq!(all().await.unwrap().usages().count(), 9000);
}

#[tokio::test]
async fn a_per_instance_limit_denies_before_redis_is_asked() {
    let (redis, clock) = (Redis::start(), clock());
    for algorithm in ALGORITHMS {
        let [one, other] = [(); 2].map(|()| redis.limiter_at(&clock));
        let local = Limit::new("local", quota(algorithm, 2, DAY)).per_instance();
        let shared = Limit::new("shared", quota(algorithm, 3, DAY));
        let both = || [Charge::new(&shared, &key()), Charge::new(&local, &key())];
        for _ in 0..2 {
            let allowed = one.check_all(both()).await.unwrap();
            assert_eq!(
                Vec::from_iter(allowed.usages().map(|u| u.decided_by())),
                [DecidedBy::Redis, DecidedBy::Local]
            );
        }
        let before = redis.decision_calls();
        assert_eq!(
            one.check_all(both()).await.unwrap_err().violated().next().unwrap().limit().name(),
            "local"
        );
        assert_eq!(redis.decision_calls(), before);

        assert!(other.check_all(both()).await.is_ok());
        assert!(other.check_all(both()).await.is_err());
        assert_eq!(
            remaining(&other, &local).await,
            1,
            "{algorithm}: Redis's denial costs the instance nothing"
        );
    }
    assert!(redis.keys().iter().all(|key| key.contains("shared")));
}

#[tokio::test]
async fn limits_of_one_name_each_keep_their_terms() {
    let (redis, shared) = (Redis::start(), Limit::new("api", Quota::per_day(10)));
    let (limiter, smaller) = (redis.limiter_at(&clock()), shared.with_quota(Quota::per_day(2)));
    let local = smaller.clone().per_instance();
    limiter.check_all([Charge::new(&shared, &key()), Charge::new(&local, &key())]).await.unwrap();
    assert_eq!((remaining(&limiter, &shared).await, remaining(&limiter, &local).await), (9, 1));

    let guarded = shared.on_failure(FailurePolicy::Closed).block_for(ms(5000)).unwrap();
    let both = || [Charge::new(&guarded, &key()), Charge::new(&smaller, &key())];
    let denied = limiter.check_all(both()).await.unwrap_err();
    assert_eq!(denied.violated().next().unwrap().blocked_for(), Some(ms(5000)));
    assert!(without_redis(patient()).check_all(both()).await.is_err());
}

#[tokio::test]
async fn a_request_that_is_dropped_between_two_stores_is_still_all_or_none() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    let local = Limit::new("local", Quota::per_day(5)).per_instance();
    let shared = Limit::new("shared", Quota::per_day(0));
    let request = limiter.check_all([Charge::new(&local, &key()), Charge::new(&shared, &key())]);
    assert!(request.now_or_never().is_none());
    assert_eq!(remaining(&limiter, &local).await, 4);
    until("the charge is given back", async || remaining(&limiter, &local).await == 5).await;
}

#[tokio::test]
async fn a_flood_that_one_slot_denies_never_reaches_a_faster_bucket_in_another() {
    let cluster = Cluster::start(false);
    let limiter = patient().clock(clock()).redis(cluster.config()).unwrap();
    let global = Limit::new("global", quota(Algorithm::TokenBucket, 5000, 1000));
    for algorithm in [Algorithm::SlidingWindow, Algorithm::TokenBucket] {
        let own = Limit::new("own", quota(algorithm, 1, 1000));
        limiter.check(&own, &key()).await.unwrap();
        let both = [Charge::new(&global, &Key::global()), Charge::new(&own, &key())];
        assert!(limiter.check_all(both).await.is_err());
    }
    assert!(!cluster.nodes.iter().flat_map(Redis::keys).any(|key| key.contains("global")));
}

#[tokio::test]
async fn of_two_rates_on_one_counter_the_slower_applies_in_either_order() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        for rates in [[100, 10], [10, 100]] {
            let name = format!("{rates:?}");
            let limits =
                rates.map(|rate| Limit::new(&name, Quota::per_minute(rate).token_bucket(2).unwrap()));
            let both = || limiter.check_all(limits.iter().map(|limit| Charge::new(limit, &key())));
            both().await.unwrap();
            assert_eq!(both().await.unwrap_err().retry_after(), Some(ms(12_000)), "{name}");
        }
    }
}

#[tokio::test]
async fn remaining_does_not_rise_for_a_leaky_charge_that_cannot_be_given_back() {
    let cluster = Cluster::start(false);
    let limiter = patient().clock(clock()).redis(cluster.config()).unwrap();
    let limit = Limit::new("leaky", quota(Algorithm::LeakyBucket, 5, DAY));
    let full = Key::global();
    limiter.check_all([Charge::new(&limit, &full).cost(5)]).await.unwrap();

    let denied =
        limiter.check_all([Charge::new(&limit, &key()), Charge::new(&limit, &full)]).await.unwrap_err();
    assert_eq!((denied.usages().next().unwrap().remaining(), remaining(&limiter, &limit).await), (4, 4));
}
