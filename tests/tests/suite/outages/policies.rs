use tower_weir::{Charge, DecidedBy, FailurePolicy, Limit, Limiter, LimiterBuilder, Quota};
use weir_tests::{Redis, free_port, ms, patient};

use crate::limiter::{burst, charge, clock, key, remaining};

pub fn without_redis(builder: LimiterBuilder) -> Limiter {
    builder.clock(clock()).redis(format!("redis://127.0.0.1:{}", free_port())).unwrap()
}

fn limit(policy: FailurePolicy) -> Limit {
    Limit::new(format!("{policy:?}"), Quota::per_day(10)).on_failure(policy)
}

#[tokio::test]
async fn local_enforces_each_instances_share_rounded_up() {
    let limiter = without_redis(patient().on_failure(FailurePolicy::Local).instances(3));
    let limit = Limit::new("shared", Quota::per_day(10));
    assert!(
        charge(&limiter, &limit, 5).await.unwrap_err().store_error().is_some(),
        "it fits once Redis is back"
    );
    limiter.reserve(&limit, &key(), 3).await.unwrap().refund();
    assert_eq!(burst(&limiter, &limit, &key(), 10).await, 4);
    let bucket = Limit::new("bucket", Quota::per_day(10).token_bucket(20).unwrap());
    assert_eq!(burst(&limiter, &bucket, &key(), 10).await, 7);
}

#[tokio::test]
async fn closed_wins_and_charges_nothing() {
    let limiter = without_redis(patient());
    let instance = Limit::new("instance", Quota::per_day(10)).per_instance();
    let all = [
        limit(FailurePolicy::Open),
        limit(FailurePolicy::Local),
        instance.clone(),
        limit(FailurePolicy::Closed),
    ];
    let denied = limiter.check_all(all.iter().map(|limit| Charge::new(limit, &key()))).await.unwrap_err();
    assert_eq!((denied.status().as_u16(), denied.retry_after()), (503, Some(ms(1000))));
    assert!(!denied.to_string().contains("127.0.0.1"), "clients may see this");

    let allowed = limiter.check_all(all[..3].iter().map(|limit| Charge::new(limit, &key()))).await.unwrap();
    assert_eq!(Vec::from_iter(allowed.usages().map(|usage| usage.remaining())), [9, 9]);
    assert_eq!(allowed.decided_by(), DecidedBy::FailurePolicy);
    assert_eq!(remaining(&limiter, &instance).await, 9);
}

#[tokio::test]
async fn failing_open_still_denies_what_can_never_fit() {
    let limiter = without_redis(patient());
    assert_eq!(
        charge(&limiter, &Limit::new("banned", Quota::per_day(0)), 1).await.unwrap_err().retry_after(),
        None
    );
}

#[tokio::test]
async fn peek_and_reset_report_the_error() {
    let (limiter, limit) = (without_redis(patient()), limit(FailurePolicy::Open));
    assert!(limiter.peek(&limit, &key()).await.is_err());
    assert!(limiter.reset(&limit, &key()).await.is_err());
}

#[tokio::test]
async fn an_open_breaker_answers_without_waiting() {
    use futures_util::FutureExt;
    let redis = Redis::start();
    let (limiter, limit) = (super::hasty(redis.url()), limit(FailurePolicy::Open));
    redis.process.signal("STOP");
    weir_tests::until("the breaker is open", async || {
        charge(&limiter, &limit, 1).await.unwrap();
        charge(&limiter, &limit, 1).now_or_never().is_some()
    })
    .await;
}
