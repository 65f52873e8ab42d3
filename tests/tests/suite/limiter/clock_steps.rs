//! A step back of the system's clock.

use std::time::SystemTime;

use tower_weir::{Charge, Key, Limit, ManualClock};
use weir_tests::{Redis, ms, patient, until};

use super::key;

#[tokio::test]
async fn a_client_within_its_rate_passes_after_the_clock_has_stepped_back_an_hour() {
    let redis = Redis::start();
    let before = ManualClock::new(SystemTime::UNIX_EPOCH.elapsed().unwrap() + ms(3_600_000));
    let (before, after) =
        (redis.limiter_at(&before), patient().clock(tower_weir::Clock::system()).redis(redis.url()).unwrap());
    let algorithms = ["sliding-window", "sliding-log", "sliding-counter", "fixed-window", "token-bucket"];
    let limit = |algorithm: &str| Limit::new("a", format!("5/s {algorithm}").parse().unwrap());
    let plain = algorithms.map(|algorithm| Charge::new(&limit(algorithm), &key()));
    let fair = Charge::new(&limit("token-bucket"), &Key::global()).fair_to(&key(), 1);
    for charge in plain.into_iter().chain([fair]) {
        while before.check_all([charge.clone()]).await.is_ok() {}
        let wait = after.check_all([charge.clone()]).await.err().and_then(|denied| denied.retry_after());
        assert!(wait <= Some(ms(2000)), "{charge:?} waits for {wait:?}");
        until("it is admitted", async || after.check_all([charge.clone()]).await.is_ok()).await;
    }
}

#[tokio::test]
async fn a_step_back_refills_nothing() {
    let redis = Redis::start();
    let before = ManualClock::new(SystemTime::UNIX_EPOCH.elapsed().unwrap() + ms(3_600_000));
    let (before, after) = (redis.limiter_at(&before), redis.limiter());
    for rate in ["2/10min", "2/10min sliding-log", "2/10min token-bucket", "2/365d fixed-window"] {
        let limit = Limit::new("a", rate.parse().unwrap());
        before.reserve(&limit, &key(), 2).await.unwrap().settle(2);
        assert_eq!(after.peek(&limit, &key()).await.unwrap().used(), 2, "{rate}");
    }
}
