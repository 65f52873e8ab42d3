//! A flood must not free a blocked key, or cost other clients their budget.

use tower_weir::{Charge, Key, Limit, Limiter, Quota};
use weir_tests::{Redis, ms};

use super::{clock, key};

#[tokio::test]
async fn a_block_outlasts_a_flood_of_new_keys_in_memory() {
    let limiter = Limiter::builder().clock(clock()).max_memory(8 << 20).in_memory();
    let limit = Limit::new("login", Quota::per_hour(2)).block_for(ms(3_600_000)).unwrap();
    for _ in 0..3 {
        let _ = limiter.check(&limit, &key()).await;
    }
    // At an eighth of the default memory, this is as many as 900,000 are for that.
    for n in (0..112_500).flat_map(|n| [n, n]) {
        let _ = limiter.check(&limit, &Key::id(n)).await;
    }
    assert_eq!(limiter.check(&limit, &key()).await.unwrap_err().retry_after(), Some(ms(3_600_000)));
    limiter.reset(&limit, &key()).await.unwrap();
    assert!(limiter.check(&limit, &key()).await.is_ok());
}

#[tokio::test]
async fn a_request_that_is_known_to_be_denied_charges_nothing_else() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let global = Limit::new("global", Quota::per_second(50).token_bucket(50).unwrap()).per_instance();
    let (by_address, by_key) =
        (Limit::new("ip", Quota::per_hour(1)), Limit::new("key", Quota::per_hour(100)));
    let request = |client: u8, api_key: u32| {
        limiter.check_all([
            Charge::new(&global, &Key::global()),
            Charge::new(&by_address, &Key::ip([192, 0, 2, client])),
            Charge::new(&by_key, &Key::id(api_key)),
        ])
    };
    assert!(request(1, 0).await.is_ok() && request(1, 1).await.is_err());

    let calls = redis.decision_calls();
    let flood = futures_util::future::join_all((2..500).map(|api_key| request(1, api_key)));
    let (flood, honest) = tokio::join!(flood, request(2, 1000));
    assert!(flood.iter().all(Result::is_err) && honest.is_ok());
    assert_eq!(redis.decision_calls(), calls + 1);
}
