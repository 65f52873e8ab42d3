use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, Limit, Limiter, Quota, Usage};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use super::{charge, clock, key};

async fn record(limiter: &Limiter, limit: &Limit, cost: u64) -> Usage {
    limiter.record([Charge::new(limit, &key()).cost(cost)]).await.unwrap().remove(0)
}

#[tokio::test]
async fn a_record_goes_past_the_limit_and_shows_its_debt() {
    let (redis, clock) = (Redis::start(), clock());
    for algorithm in ALGORITHMS {
        for limiter in redis.both_stores(&clock) {
            let limit = Limit::new("a", quota(algorithm, 10, 60_000));
            let usages = join_all((0..4).map(|_| record(&limiter, &limit, 4))).await;
            let seen = Vec::from_iter(usages.iter().map(|usage| (usage.used(), usage.remaining())));
            assert_eq!(seen, [(4, 6), (8, 2), (12, 0), (16, 0)], "{algorithm}");
            let peeked = limiter.peek(&limit, &key()).await.unwrap();
            assert_eq!(peeked.used(), 16);

            let forgiving = Limit::new("b", limit.quota()).max_debt(0);
            let usages = [record(&limiter, &forgiving, 30).await, record(&limiter, &forgiving, 5).await];
            assert_eq!(usages.map(|usage| usage.used()), [10, 10]);
        }
    }
}

#[tokio::test]
async fn a_record_under_a_limit_of_zero_or_none_does_no_harm() {
    let (redis, clock) = (Redis::start(), clock());
    let quotas = ALGORITHMS.map(|algorithm| quota(algorithm, 0, 1000));
    for limiter in redis.both_stores(&clock) {
        for quota in quotas.into_iter().chain([Quota::concurrent(0)]) {
            let limit = Limit::new("zero", quota);
            assert_eq!(record(&limiter, &limit, u64::MAX).await.remaining(), 0);
            assert_eq!(charge(&limiter, &limit, 1).await.unwrap_err().retry_after(), None);
        }
        assert_eq!(record(&limiter, &Limit::new("all", Quota::unlimited()), 5).await.used(), 0);
    }
}

#[tokio::test]
async fn a_log_in_debt_stays_short_and_forgives_nothing_early() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let limits = [Algorithm::SlidingWindow, Algorithm::SlidingLog]
        .map(|algorithm| Limit::new("a", quota(algorithm, 5, 64_000)));
    for _ in 0..2000 {
        clock.advance(ms(30));
        limiter.record(limits.iter().map(|limit| Charge::new(limit, &key()))).await.unwrap();
    }
    assert!(redis.get::<u64>("STRLEN rl:v1:{id:alice}:a:sw64000") < 1024);
    assert!(redis.get::<u64>("LLEN rl:v1:{id:alice}:a:sl64000") < 80);
    assert_eq!(limiter.peek(&limits[1], &key()).await.unwrap().used(), 2000);
}
