use tower_weir::{Limit, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use super::{charge, clock, key, remaining};

fn bucket(burst: u64) -> Limit {
    Limit::new("mail", "1/10min".parse::<Quota>().unwrap().token_bucket(burst).unwrap())
}

#[tokio::test]
async fn a_lowered_burst_locks_a_key_out_only_for_the_debt_that_is_allowed() {
    for (max_debt, wait) in [(0, 600_000), (2, 1_800_000)] {
        let (redis, clock) = (Redis::start(), clock());
        let (stores, lowered) = (redis.both_stores(&clock), bucket(5).max_debt(max_debt));
        for limiter in &stores {
            charge(limiter, &bucket(200), 150).await.unwrap();
        }
        let stored = || redis.get::<Vec<u8>>(&format!("GET {}", redis.keys()[0]));
        let before = stored();
        for limiter in &stores {
            assert_eq!(charge(limiter, &lowered, 1).await.unwrap_err().retry_after(), Some(ms(wait)));
            assert_eq!(
                charge(limiter, &bucket(5), 1).await.unwrap_err().retry_after(),
                Some(ms(146 * 600_000))
            );
        }
        assert_eq!(stored(), before);

        clock.advance(ms(wait - 1));
        for limiter in &stores {
            assert_eq!(charge(limiter, &lowered, 1).await.unwrap_err().retry_after(), Some(ms(1)));
        }
        clock.advance(ms(1));
        for limiter in &stores {
            assert!(charge(limiter, &lowered, 1).await.is_ok());
            assert_eq!(charge(limiter, &lowered, 1).await.unwrap_err().retry_after(), Some(ms(600_000)));
        }
    }
}

#[tokio::test]
async fn a_huge_settlement_costs_no_more_than_a_full_quota() {
    for algorithm in ALGORITHMS {
        let (redis, clock) = (Redis::start(), clock());
        let limit = Limit::new("tokens", quota(algorithm, 10, 1000)).max_debt(0);
        let stores = redis.both_stores(&clock);
        for limiter in &stores {
            let usages =
                limiter.reserve(&limit, &key(), 1).await.unwrap().settle_and_wait(1_000_000).await.unwrap();
            assert!(usages[0].reset() <= ms(1100), "{algorithm}");
            assert!(
                charge(limiter, &limit, 0).await.is_ok() && charge(limiter, &limit, 1).await.is_err(),
                "{algorithm}"
            );
        }
        clock.advance(ms(1500));
        for limiter in &stores {
            assert!(remaining(limiter, &limit).await >= 5, "{algorithm}");
        }
    }
}
