use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, Limit, Limiter, Quota, Usage};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use super::{charge, clock, key};

async fn record(limiter: &Limiter, limit: &Limit, cost: u64) -> Usage {
    limiter.record([Charge::new(limit, &key()).cost(cost)]).await.unwrap().remove(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn four_instances_racing_through_a_month_cross_each_threshold_once() {
    let (redis, clock) = (Redis::start(), clock());
    let limit = Limit::new("tokens", Quota::per_month(5000));
    let limiters = [(); 4].map(|()| redis.limiter_at(&clock));
    let spend = |n: usize| {
        let (limiter, limit) = (limiters[n % 4].clone(), limit.clone());
        tokio::spawn(async move {
            if n.is_multiple_of(3) {
                return vec![record(&limiter, &limit, 7).await];
            }
            let Ok(reservation) = limiter.reserve(&limit, &key(), 2).await else { return Vec::new() };
            let settled = reservation.settle_and_wait(2 + n as u64 % 5).await.unwrap();
            reservation.allowed().usages().cloned().chain(settled).collect()
        })
    };
    let usages = Vec::from_iter(join_all((0..3000).map(spend)).await.into_iter().flat_map(Result::unwrap));
    for share in [0.07, 0.5, 0.8, 0.999, 1.0, 1.2] {
        assert_eq!(usages.iter().filter(|usage| usage.crossed(share)).count(), 1, "{share}");
    }
}

#[tokio::test]
async fn a_record_goes_past_the_limit_and_shows_its_debt() {
    let (redis, clock) = (Redis::start(), clock());
    for algorithm in ALGORITHMS {
        for limiter in redis.both_stores(&clock) {
            let limit = Limit::new("a", quota(algorithm, 10, 60_000));
            let usages = join_all((0..4).map(|_| record(&limiter, &limit, 4))).await;
            let seen = Vec::from_iter(
                usages.iter().map(|usage| (usage.used(), usage.remaining(), usage.crossed(0.8))),
            );
            assert_eq!(seen, [(4, 6, false), (8, 2, true), (12, 0, false), (16, 0, false)], "{algorithm}");
            let peeked = limiter.peek(&limit, &key()).await.unwrap();
            assert_eq!((peeked.used(), peeked.crossed(1.6)), (16, false));

            let forgiving = Limit::new("b", limit.quota()).max_debt(0);
            let crossed = [record(&limiter, &forgiving, 30).await, record(&limiter, &forgiving, 5).await];
            assert_eq!(crossed.map(|usage| (usage.used(), usage.crossed(1.0))), [(10, true), (10, false)]);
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
