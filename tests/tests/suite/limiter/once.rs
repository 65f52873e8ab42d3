//! Records and refunds that have an id.

use tower_weir::{Charge, Key, Limit, Quota, StoreErrorKind};
use weir_tests::{Cluster, Redis, ms, patient};

use super::{DAY, clock, key, used};

fn tokens() -> Limit {
    Limit::new("tokens", Quota::per_month(1000))
}

fn event(units: u64) -> [Charge; 1] {
    [Charge::new(&tokens(), &key()).cost(units).once("event-17")]
}

#[tokio::test]
async fn an_id_counts_once_in_each_direction_for_each_limit_and_key() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    let [memory, standalone] = redis.both_stores(&clock());
    for limiter in [memory, standalone, patient().redis(cluster.config()).unwrap()] {
        let (first, second) = tokio::join!(limiter.record(event(100)), limiter.record(event(100)));
        assert_eq!([first.unwrap()[0].used(), second.unwrap()[0].used()], [100, 100]);
        for _ in 0..2 {
            assert_eq!(limiter.refund(event(30)).await.unwrap()[0].used(), 70);
        }
        let calls = Limit::new("calls", Quota::per_day(1000));
        let others = [Charge::new(&calls, &key()), Charge::new(&tokens(), &Key::id("bob"))];
        let usages = limiter.record(others.map(|charge| charge.cost(5).once("event-17"))).await.unwrap();
        assert_eq!([usages[0].used(), usages[1].used()], [5, 5]);
    }
}

#[tokio::test]
async fn an_id_with_other_units_or_on_a_check_is_refused() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        limiter.record(event(100)).await.unwrap();
        let error = limiter.record(event(101)).await.unwrap_err();
        assert!(
            error.kind() == StoreErrorKind::Invalid && error.to_string().contains("other units"),
            "{error}"
        );
        assert!(limiter.check_all(event(1)).await.unwrap_err().store_error().is_some());
        assert_eq!((used(&limiter, &tokens()).await, limiter.health().owed()), (100, 0));
    }
}

#[tokio::test]
async fn any_text_is_an_id_of_its_own() {
    let redis = Redis::start();
    let ids = ["", " ", "a b", "a%20b", "{x}", "\n", "é", &"x".repeat(5000), &"x".repeat(5001)];
    for limiter in redis.both_stores(&clock()) {
        for id in ids.iter().chain(&ids) {
            limiter.record([Charge::new(&tokens(), &key()).once(id)]).await.unwrap();
        }
        assert_eq!(used(&limiter, &tokens()).await, ids.len() as u64);
    }
}

#[tokio::test]
async fn an_id_is_kept_for_seven_days() {
    let (redis, clock) = (Redis::start(), clock());
    let [memory, in_redis] = redis.both_stores(&clock);
    in_redis.record(event(1)).await.unwrap();
    let lifetime: u64 = redis.get("PTTL rl:v1:{id:alice}:once=tokens=+event-17");
    assert!((7 * DAY - 60_000..=7 * DAY).contains(&lifetime));

    memory.record(event(1)).await.unwrap();
    for (step, units) in [(7 * DAY - 1, 1), (1, 2)] {
        clock.advance(ms(step));
        assert_eq!(memory.record(event(1)).await.unwrap()[0].used(), units);
    }
}
