use tower_weir::{Limit, Quota};
use weir_tests::{Redis, ms};

use super::{burst, charge, clock, key};

#[tokio::test]
async fn a_flood_costs_redis_almost_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("flood", Quota::per_minute(1)));
    assert_eq!(burst(&limiter, &limit, &key(), 2).await, 1);
    let before = redis.decision_calls();
    for _ in 0..1000 {
        clock.advance(ms(1));
        assert_eq!(burst(&limiter, &limit, &key(), 20).await, 0);
    }
    assert!((10..=15).contains(&(redis.decision_calls() - before)));
}

#[tokio::test]
async fn a_reset_elsewhere_lifts_a_block_once_the_clock_has_moved_100_ms() {
    let (redis, clock) = (Redis::start(), clock());
    let [here, support] = [(); 2].map(|()| redis.limiter_at(&clock));
    let limit = Limit::new("login", Quota::per_second(1)).block_for(ms(3_600_000)).unwrap();
    assert_eq!(burst(&here, &limit, &key(), 2).await, 1);
    clock.advance(ms(5000));
    for instance in [&here, &support] {
        assert_eq!(charge(instance, &limit, 1).await.unwrap_err().retry_after(), Some(ms(3_595_000)));
    }
    support.reset(&limit, &key()).await.unwrap();
    assert!(charge(&here, &limit, 1).await.is_err());
    clock.advance(ms(100));
    assert!(charge(&here, &limit, 1).await.is_ok());
}

#[tokio::test]
async fn a_local_change_or_another_request_is_not_answered_from_memory() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("api", Quota::per_day(10)));
    let reservation = limiter.reserve(&limit, &key(), 8).await.unwrap();
    let left =
        async |cost| charge(&limiter, &limit, cost).await.unwrap_err().usages().next().unwrap().remaining();
    assert_eq!(left(5).await, 2);
    assert!(charge(&limiter, &limit, 1).await.is_ok());
    assert_eq!(left(5).await, 1);
    assert!(charge(&limiter, &limit.with_quota(Quota::per_day(14)), 5).await.is_ok());
    assert_eq!(left(4).await, 0);
    reservation.refund();
    assert!(charge(&limiter, &limit, 4).await.is_ok());
    assert_eq!(left(4).await, 0);
    limiter.reset(&limit, &key()).await.unwrap();
    assert!(charge(&limiter, &limit, 4).await.is_ok());
}

#[tokio::test]
async fn a_denial_that_a_refund_has_outdated_is_not_remembered() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("api", Quota::per_day(1)));
    let reservation = limiter.reserve(&limit, &key(), 1).await.unwrap();
    let (denied, ()) = tokio::join!(charge(&limiter, &limit, 1), async { reservation.refund() });
    assert!(denied.is_err());
    assert!(charge(&limiter, &limit, 1).await.is_ok());
}
