use std::pin::pin;

use futures_util::{future::join_all, poll};
use tower_weir::{Allowed, DecidedBy, Key, Limit, Limiter, Quota, StoreErrorKind};
use weir_tests::{Fault, Redis, Relay, ms, patient};

use crate::limiter::{charge, key};

async fn stampede(limiter: &Limiter, limit: u32) -> Vec<Allowed> {
    let limit = Limit::new("daily", Quota::per_day(limit));
    let callers = (0..10_000).map(|_| {
        let (limiter, limit) = (limiter.clone(), limit.clone());
        tokio::spawn(async move { limiter.check(&limit, &key()).await })
    });
    join_all(callers).await.into_iter().flat_map(Result::unwrap).collect()
}

fn count(admitted: &[Allowed], by: DecidedBy) -> usize {
    admitted.iter().filter(|allowed| allowed.decided_by() == by).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_callers_are_admitted_exactly_to_the_limit() {
    let redis = Redis::start();
    let admitted = stampede(&redis.limiter(), 6000).await;
    assert_eq!((admitted.len(), count(&admitted, DecidedBy::Redis)), (6000, 6000));
}

#[tokio::test]
async fn what_overflows_a_tiny_queue_is_limited_locally() {
    let redis = Redis::start();
    let limiter = patient().queue_capacity(4).instances(2).redis(redis.url()).unwrap();
    let admitted = stampede(&limiter, 100).await;
    assert_eq!((count(&admitted, DecidedBy::Local), count(&admitted, DecidedBy::FailurePolicy)), (50, 0));
    assert!((4..=100).contains(&count(&admitted, DecidedBy::Redis)));
    let other = Limit::new("other", Quota::per_day(1));
    assert_eq!(
        charge(&limiter, &other, 1).await.unwrap().decided_by(),
        DecidedBy::Redis,
        "the breaker stays closed"
    );
}

#[tokio::test]
async fn a_stalled_process_does_not_open_the_gate() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::Delay(ms(100), ms(0)));
    let (limiter, limit) = (super::hasty(relay.url()), Limit::new("stall", Quota::per_day(100)));
    super::is_exact(&limiter).await;
    for turns in [0, 1, 2, 3, 0, 1, 2, 3] {
        let mut request = pin!(charge(&limiter, &limit, 1));
        assert!(poll!(&mut request).is_pending());
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
        assert!(poll!(&mut request).is_pending(), "the stall must hit a request that waits");
        std::thread::sleep(ms(700));
        let error = request.await.unwrap().store_error().map(|error| error.kind());
        assert!(matches!(error, None | Some(StoreErrorKind::Overloaded)), "{error:?}");
    }
}

#[tokio::test]
async fn a_backlog_in_redis_that_outlasts_the_deadline_does_not_open_the_gate() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = Limiter::builder().timeout(ms(2000)).redis(relay.url()).unwrap();
    let limit = Limit::new("backlog", Quota::per_day(1));
    super::is_exact(&limiter).await;
    relay.set(Fault::Trickle(ms(25)));
    let keys: Vec<Key> = (0..10_001).map(Key::id).collect();
    for wave in keys.chunks(10_000) {
        let results = join_all(wave.iter().map(|key| limiter.check(&limit, key))).await;
        let admitted: Vec<Allowed> = results.into_iter().map(Result::unwrap).collect();
        assert!(count(&admitted, DecidedBy::Local) > 0);
        assert_eq!(count(&admitted, DecidedBy::FailurePolicy), 0);
    }
}
