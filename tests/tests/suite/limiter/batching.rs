use futures_util::future::join_all;
use tower_weir::{Key, Limit, Limiter, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{DAY, burst, clock, key, remaining};

/// The `remaining` of every admission, when each limiter has 64 callers that try 8 times.
async fn race(limiters: &[Limiter], limit: &Limit) -> Vec<u64> {
    let callers = limiters.iter().cycle().take(64 * limiters.len()).map(|limiter| {
        let (limiter, limit) = (limiter.clone(), limit.clone());
        tokio::spawn(async move {
            let mut seen = Vec::new();
            for _ in 0..8 {
                seen.extend(limiter.check(&limit, &key()).await.map(|allowed| allowed.remaining().unwrap()));
            }
            seen
        })
    });
    let mut seen: Vec<u64> = join_all(callers).await.into_iter().flat_map(Result::unwrap).collect();
    seen.sort_unstable();
    seen
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn four_limiters_admit_exactly_the_limit() {
    let (redis, frozen) = (Redis::start(), clock());
    let memory = patient().clock(frozen.clone()).in_memory();
    let fleets = [
        ("real-time", [(); 4].map(|()| redis.limiter())),
        ("one-millisecond", [(); 4].map(|()| redis.limiter_at(&frozen))),
        ("memory", [(); 4].map(|()| memory.clone())),
    ];
    for (name, limiters) in fleets {
        for algorithm in ALGORITHMS {
            let limit = Limit::new(name, quota(algorithm, 777, 366 * DAY));
            assert_eq!(race(&limiters, &limit).await, Vec::from_iter(0..777), "{name} {algorithm}");
        }
    }
}

#[tokio::test]
async fn concurrent_requests_share_calls() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("many", Quota::per_day(5)));
    let keys: Vec<Key> = (0..2000).map(Key::id).collect();
    assert_eq!(remaining(&limiter, &limit).await, 5);
    let results = join_all(keys.iter().map(|key| limiter.check(&limit, key))).await;
    assert!(results.iter().all(|result| result.as_ref().unwrap().remaining() == Some(4)));
    assert!((8..100).contains(&redis.decision_calls()), "batches are neither tiny nor unbounded");
}

#[tokio::test]
async fn equal_requests_each_get_their_own_delay() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, key) = (redis.limiter_at(&clock), key());
    let limit = Limit::new("queue", Quota::per_second(3).leaky_bucket(4).unwrap());
    let results = join_all((0..5).map(|_| limiter.check(&limit, &key))).await;
    let delays: Vec<_> = results.iter().flatten().map(|allowed| allowed.delay()).collect();
    assert_eq!(delays, [0, 334, 667, 1000].map(ms));
}

#[tokio::test]
async fn a_request_that_is_dropped_in_the_queue_is_not_sent() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("gone", Quota::per_day(5)));
    assert!(futures_util::FutureExt::now_or_never(burst(&limiter, &limit, &key(), 3)).is_none());
    assert_eq!(remaining(&limiter, &limit).await, 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_instance_sends_one_command_for_a_request() {
    let redis = Redis::start();
    let (limiter, limit) =
        (redis.limiter(), Limit::new("api", weir_tests::quota(weir_tests::ALGORITHMS[0], 100, 60_000)));
    limiter.check(&limit, &Key::global()).await.unwrap();
    let before = (redis.decision_calls(), redis.calls("ping"));
    let requests = tokio::spawn(async move {
        for _ in 0..20 {
            tokio::time::sleep(weir_tests::ms(8)).await;
            limiter.check(&limit, &Key::global()).await.unwrap();
        }
    });
    requests.await.unwrap();
    assert_eq!((redis.decision_calls(), redis.calls("ping")), (before.0 + 20, before.1));
}
