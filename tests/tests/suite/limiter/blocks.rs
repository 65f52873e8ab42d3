use tower_weir::{ChangeError, Limit, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use super::{charge, clock, key, remaining, says};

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
                "{quota:#}"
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
