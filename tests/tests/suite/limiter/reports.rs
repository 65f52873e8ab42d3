//! `report` and `keys`.

use std::collections::BTreeSet;

use futures_util::TryStreamExt;
use serde_json::json;
use tower_weir::{Charge, Key, Limit, Limiter, Quota, StoreErrorKind};
use weir_tests::{Cluster, Redis, ms, patient};

use super::{DAY, START, charge, clock, key, odd_keys, spent, time};

const HOUR: u64 = DAY / 24;

fn plan(rate: &str) -> Limit {
    Limit::new("api", rate.parse().unwrap())
}

fn bytes(redis: &Redis, name: &str) -> u64 {
    redis.get(&format!("MEMORY USAGE rl:v1:{{id:alice}}:{name}"))
}

#[tokio::test]
async fn seventy_days_stay_exact_in_every_store_and_take_little_memory() {
    let (redis, cluster, clock) = (Redis::start(), Cluster::start(false), clock());
    let [memory, standalone] = redis.both_stores(&clock);
    let limiters = [memory, standalone, patient().clock(clock.clone()).redis(cluster.config()).unwrap()];
    let limit = plan("100/day in UTC credits 1000000");
    let mut largest = 0;
    for turn in 0..70 * 8 {
        clock.set(ms(START + turn * 3 * HOUR));
        for limiter in &limiters {
            charge(limiter, &limit, 30).await.unwrap();
        }
        largest = largest.max(bytes(&redis, "api:bill"));
    }
    assert!(largest < 2500 && bytes(&redis, "credits=api") < 2500, "{largest}");
    for limiter in &limiters {
        let report = limiter.report(&limit, &key(), time(START)..time(START + 70 * DAY)).await.unwrap();
        assert_eq!((report.units(), report.credits(), report.days().len()), (7000, 9800, 70));
        assert!(report.days().all(|day| (day.units(), day.credits(), day.length()) == (100, 140, 1)));
        assert_eq!(spent(limiter, &limit, START + DAY, START + 2 * DAY).await, 100);
    }
}

#[tokio::test]
async fn a_daily_plan_outlasts_a_weekend_and_has_no_key_for_credits() {
    let (redis, clock) = (Redis::start(), clock());
    let [memory, in_redis] = redis.both_stores(&clock);
    let limit = plan("100/day in UTC credits 5 overage 1000");
    for limiter in [&memory, &in_redis] {
        limiter.reserve(&limit, &key(), 60).await.unwrap().settle_and_wait(40).await.unwrap();
    }
    assert_eq!(redis.keys(), ["rl:v1:{id:alice}:api:bill"]);
    assert!(redis.get::<u64>("PTTL rl:v1:{id:alice}:api:bill") >= 70 * DAY);
    clock.advance(ms(70 * DAY));
    assert_eq!(spent(&memory, &limit, START, START + DAY).await, 40);
    assert_eq!(memory.keys(&limit).try_collect::<Vec<_>>().await.unwrap(), [key()]);
}

#[tokio::test]
async fn a_day_in_another_zone_is_right_or_names_times_that_are() {
    let (redis, clock) = (Redis::start(), clock());
    let limiters = redis.both_stores(&clock);
    let limit = plan("100000/month");
    for hour in 0..8 * 24 {
        clock.set(ms(START + hour * HOUR));
        for limiter in &limiters {
            charge(limiter, &limit, 10).await.unwrap();
        }
    }
    for limiter in &limiters {
        let mut errors = 0;
        for start in (0..7).map(|day| START + day * DAY + 7 * HOUR) {
            match limiter.spent(&limit, &key(), time(start)..time(start + DAY)).await {
                Ok(units) => assert_eq!(units, 240),
                Err(error) => {
                    errors += 1;
                    let text = error.to_string();
                    let times = text.split([' ', ',']).filter_map(|word| humantime::parse_rfc3339(word).ok());
                    for edge in times.skip(1) {
                        limiter.spent(&limit, &key(), time(START)..edge).await.unwrap();
                    }
                    assert!(
                        error.kind() == StoreErrorKind::Invalid && text.contains("or use UTC days"),
                        "{text}"
                    );
                }
            }
        }
        assert!(errors > 0);
    }
}

#[tokio::test]
async fn a_time_whose_usage_may_have_expired_is_refused() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limit = plan("100/month");
        let error = limiter.report(&limit, &key(), time(START - 90 * DAY)..time(START)).await.unwrap_err();
        assert!(error.to_string().contains("before 2026-07-14T00:00:00Z may have expired"), "{error}");
        assert_eq!(spent(&limiter, &limit, START - 70 * DAY, START).await, 0);
    }
}

#[tokio::test]
async fn a_report_serializes() {
    let (limiter, limit) = (Limiter::builder().clock(clock()).in_memory(), plan("10/month credits 5"));
    charge(&limiter, &limit, 12).await.unwrap();
    let report = limiter.report(&limit, &key(), time(START)..time(START + DAY)).await.unwrap();
    let expected = json!({
        "key": "id:alice", "from": "2026-09-22T00:00:00Z", "to": "2026-09-23T00:00:00Z",
        "units": 10, "credits": 2, "restored": 0, "days": [{ "date": "2026-09-22", "units": 10, "credits": 2 }],
    });
    assert_eq!(serde_json::to_value(report).unwrap(), expected);
}

#[tokio::test]
async fn keys_lists_each_key_of_the_limit_once_in_every_store() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    let keys = Vec::from_iter(odd_keys().into_iter().chain((1000..1500).map(Key::id)));
    let names = |keys: &[Key]| BTreeSet::from_iter(keys.iter().map(Key::to_string));
    for limiter in [Limiter::in_memory(), redis.limiter(), patient().redis(cluster.config()).unwrap()] {
        let (limit, other) = (plan("0/month credits 9"), Limit::new("api2", Quota::per_month(9)));
        limiter.record(keys.iter().map(|key| Charge::new(&limit, key))).await.unwrap();
        limiter.check(&other, &Key::id("other")).await.unwrap();
        let listed: Vec<Key> = limiter.keys(&limit).try_collect().await.unwrap();
        assert!(names(&listed) == names(&keys) && listed.len() == names(&keys).len());
    }
}
