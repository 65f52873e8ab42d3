use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, Limit, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use super::{DAY, START, charge, clock, key, remaining};

#[tokio::test]
async fn of_ten_parallel_reservations_one_fits() {
    let (redis, key) = (Redis::start(), key());
    for limiter in redis.both_stores(&clock()) {
        for algorithm in ALGORITHMS {
            let limit = Limit::new("tokens", quota(algorithm, 1000, DAY));
            let results = join_all((0..10).map(|_| limiter.reserve(&limit, &key, 800))).await;
            assert_eq!(results.iter().flatten().count(), 1);
            drop(results);
            assert_eq!(remaining(&limiter, &limit).await, 200, "a dropped reservation keeps its estimate");
        }
    }
}

#[tokio::test]
async fn the_first_settlement_wins_and_an_excess_is_a_debt() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limit = Limit::new("tokens", Quota::per_second(100).token_bucket(100).unwrap());
        let reservation = limiter.reserve(&limit, &key(), 80).await.unwrap();
        reservation.clone().settle(30);
        reservation.refund();
        assert_eq!(remaining(&limiter, &limit).await, 70);

        limiter.reserve(&limit, &key(), 0).await.unwrap().settle(270);
        assert_eq!(charge(&limiter, &limit, 1).await.unwrap_err().retry_after(), Some(ms(2010)));

        let slow = Limit::new("slow", Quota::per_day(1).token_bucket(1).unwrap());
        limiter.reserve(&slow, &key(), 1).await.unwrap().settle(u64::MAX);
        assert_eq!(charge(&limiter, &slow, 1).await.unwrap_err().retry_after(), Some(ms(36_525 * DAY)));
    }
}

#[tokio::test]
async fn a_late_refund_gives_the_new_window_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        // Two windows on, and in the very next one.
        for (name, later, cost, left) in [("late", 2000, 10, 0), ("next", 1500, 4, 6)] {
            for algorithm in ALGORITHMS {
                let limit = Limit::new(name, quota(algorithm, 10, 1000));
                clock.set(ms(START));
                let reservation = limiter.reserve(&limit, &key(), 10).await.unwrap();
                clock.advance(ms(later));
                charge(&limiter, &limit, cost).await.unwrap();
                reservation.refund();
                assert_eq!(remaining(&limiter, &limit).await, left, "{name}, {algorithm}");
            }
        }
    }
}

#[tokio::test]
async fn a_token_bucket_returns_what_has_not_drained_and_a_leaky_one_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for (algorithm, left) in [(Algorithm::TokenBucket, 6), (Algorithm::LeakyBucket, 2)] {
            let limit = Limit::new("bucket", quota(algorithm, 10, 1000));
            let reservation = limiter.reserve(&limit, &key(), 6).await.unwrap();
            charge(&limiter, &limit, 4).await.unwrap();
            clock.advance(ms(200));
            reservation.refund();
            assert_eq!(remaining(&limiter, &limit).await, left);
        }
    }
}

#[tokio::test]
async fn a_refund_creates_no_key() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    for algorithm in ALGORITHMS {
        let limit = Limit::new("gone", quota(algorithm, 10, DAY));
        let reservation = limiter.reserve(&limit, &key(), 4).await.unwrap();
        limiter.reset(&limit, &key()).await.unwrap();
        reservation.refund();
        assert_eq!(remaining(&limiter, &limit).await, 10);
    }
    assert_eq!(redis.keys(), [""; 0]);
}

#[tokio::test]
async fn one_limit_of_several_can_be_settled() {
    let redis = Redis::start();
    let [calls, tokens] = ["calls", "tokens"].map(|name| Limit::new(name, Quota::per_day(1000)));
    for limiter in redis.both_stores(&clock()) {
        let charges = [Charge::new(&calls, &key()), Charge::new(&tokens, &key()).cost(800)];
        limiter.reserve_all(charges).await.unwrap().allowed().reservation("tokens").settle(150);
        assert_eq!((remaining(&limiter, &calls).await, remaining(&limiter, &tokens).await), (999, 850));
    }
}
