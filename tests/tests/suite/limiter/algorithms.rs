use tower_weir::{Algorithm, Clock, DecidedBy, Key, Limit, Limiter, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{DAY, START, burst, charge, clock, key, remaining};

#[tokio::test]
async fn sliding_log_tells_each_denial_its_wait() {
    let (redis, clock) = (Redis::start(), clock());
    let limit = Limit::new("log", quota(Algorithm::SlidingLog, 5, 1000));
    for limiter in redis.both_stores(&clock) {
        let mut waits = Vec::new();
        for at in [1000, 1100, 1200, 1300, 1400, 1500, 1600, 2001] {
            clock.set(ms(at));
            waits.push(
                charge(&limiter, &limit, 1)
                    .await
                    .err()
                    .map(|denied| denied.retry_after().unwrap().as_millis()),
            );
        }
        assert_eq!(waits, [None, None, None, None, None, Some(500), Some(400), None]);
    }
}

#[tokio::test]
async fn sliding_log_gives_a_steady_client_its_limit_in_each_second() {
    let (redis, clock) = (Redis::start(), clock());
    let limit = Limit::new("log", quota(Algorithm::SlidingLog, 5, 1000));
    for limiter in redis.both_stores(&clock) {
        let mut per_second = [0; 3];
        for at in (0..3000).step_by(100) {
            clock.set(ms(at));
            per_second[at as usize / 1000] += burst(&limiter, &limit, &key(), 1).await;
        }
        assert_eq!(per_second, [5, 5, 5]);
    }
}

#[tokio::test]
async fn sliding_counter_holds_at_the_edge_where_fixed_window_doubles() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for (algorithm, after_the_edge) in [(Algorithm::SlidingCounter, 0), (Algorithm::FixedWindow, 10)] {
            let limit = Limit::new("edge", quota(algorithm, 10, 1000));
            clock.set(ms(10_990));
            assert_eq!(burst(&limiter, &limit, &key(), 10).await, 10);
            clock.set(ms(11_010));
            assert_eq!(burst(&limiter, &limit, &key(), 12).await, after_the_edge);
        }
    }
}

#[tokio::test]
async fn sustained_rates_are_right() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for rate in ["2/s", "1/10s", "3/day", "1500/s", "1000000/s", "5/365d"] {
            let rate: Quota = rate.parse().unwrap();
            let period = rate.period().as_millis() as u64;
            // The sliding counter falls short of the rate by design, and the log has a smaller range.
            for algorithm in ALGORITHMS.into_iter().filter(|algorithm| match algorithm {
                Algorithm::SlidingLog => rate.limit() <= 10_000,
                other => *other != Algorithm::SlidingCounter,
            }) {
                let (limit, mut taken) =
                    (Limit::new(rate.to_string(), quota(algorithm, rate.limit(), period)), 0);
                // A greedy client, 200 times in each of five periods.
                for tick in 0..1000 {
                    clock.set(ms(START.next_multiple_of(period) + tick * period / 200));
                    let units = remaining(&limiter, &limit).await;
                    charge(&limiter, &limit, units).await.unwrap();
                    taken += units;
                }
                let extra = if matches!(algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket) {
                    rate.limit()
                } else {
                    0
                };
                let (most, slack) = (5 * rate.limit() + extra, extra.div_ceil(100));
                assert!((most - slack..=most).contains(&taken), "{rate} {algorithm}: {taken}");
            }
        }
    }
}

#[tokio::test]
async fn extreme_limits_and_costs() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for algorithm in ALGORITHMS {
            let zero = Limit::new("zero", quota(algorithm, 0, 1000));
            for cost in [0, 1] {
                assert_eq!(charge(&limiter, &zero, cost).await.unwrap_err().retry_after(), None);
            }
            let one = Limit::new("one", quota(algorithm, 1, 1000));
            for cost in [2, u64::MAX] {
                assert_eq!(charge(&limiter, &one, cost).await.unwrap_err().retry_after(), None);
            }
            assert_eq!(burst(&limiter, &one, &key(), 3).await, 1, "{algorithm}");
        }
        let roomy = Limit::new("burst", Quota::per_second(0).token_bucket(50).unwrap());
        assert!(charge(&limiter, &roomy, 1).await.is_err());
        for algorithm in ALGORITHMS.into_iter().filter(|algorithm| *algorithm != Algorithm::SlidingLog) {
            let (big, before) =
                (Limit::new("big", quota(algorithm, 1_000_000, 1000)), redis.decision_calls());
            assert_eq!(charge(&limiter, &big, 200_000).await.unwrap().remaining(), Some(800_000));
            assert!(redis.decision_calls() <= before + 1);
        }
        let free = Limit::new("free", Quota::unlimited());
        assert_eq!(charge(&limiter, &free, u64::MAX).await.unwrap().remaining(), None);
    }
    assert!(!redis.keys().iter().any(|key| ["zero", "burst", "free"].iter().any(|name| key.contains(name))));
}

#[tokio::test]
async fn a_client_that_polls_is_admitted_on_time() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for algorithm in ALGORITHMS {
            let limit = Limit::new("poll", quota(algorithm, 2, 170));
            charge(&limiter, &limit, 2).await.unwrap();
            let wait =
                charge(&limiter, &limit, 1).await.unwrap_err().retry_after().unwrap().as_millis() as u64;
            for left in (1..wait).rev() {
                clock.advance(ms(1));
                assert_eq!(charge(&limiter, &limit, 1).await.unwrap_err().retry_after(), Some(ms(left)));
            }
            clock.advance(ms(1));
            charge(&limiter, &limit, 1).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_changed_limit_keeps_the_usage_and_a_changed_period_starts_afresh() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for algorithm in ALGORITHMS {
            let limit = |limit, period| Limit::new("plan", quota(algorithm, limit, period));
            assert_eq!(burst(&limiter, &limit(5, DAY), &key(), 9).await, 5);
            assert_eq!(burst(&limiter, &limit(8, DAY), &key(), 9).await, 3);
            assert_eq!(burst(&limiter, &limit(2, DAY), &key(), 9).await, 0);
            assert_eq!(burst(&limiter, &limit(2, 1000), &key(), 9).await, 2);
        }
    }
}

#[tokio::test]
async fn a_clock_that_steps_back_grants_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for algorithm in ALGORITHMS {
            let limit = Limit::new("back", quota(algorithm, 4, 1000));
            clock.set(ms(START));
            charge(&limiter, &limit, 3).await.unwrap();
            clock.set(ms(START - 5000));
            assert_eq!(burst(&limiter, &limit, &key(), 4).await, 1);
            clock.set(ms(START));
            assert_eq!(remaining(&limiter, &limit).await, 0);
        }
    }
}

#[tokio::test]
async fn a_block_is_neither_extended_by_denials_nor_lifted_by_a_refund_that_leaves_no_room() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        for algorithm in ALGORITHMS {
            let limit = Limit::new("login", quota(algorithm, 2, 1000)).block_for(ms(60_000)).unwrap();
            assert_eq!(charge(&limiter, &limit, 3).await.unwrap_err().retry_after(), None);
            let reservation =
                limiter.reserve(&limit, &key(), 2).await.expect("what can never fit starts no block");
            assert_eq!(charge(&limiter, &limit, 2).await.unwrap_err().retry_after(), Some(ms(60_000)));
            reservation.settle(1);
            clock.advance(ms(59_999));
            assert_eq!(charge(&limiter, &limit, 1).await.unwrap_err().retry_after(), Some(ms(1)));
            assert_eq!(limiter.peek(&limit, &key()).await.unwrap().blocked_for(), Some(ms(1)));
            clock.advance(ms(1));
            assert_eq!(burst(&limiter, &limit, &key(), 3).await, 2);
            limiter.reset(&limit, &key()).await.unwrap();
            assert_eq!(charge(&limiter, &limit, 1).await.unwrap().remaining(), Some(1));
        }
    }
}

#[tokio::test]
async fn real_clocks_move() {
    let redis = Redis::start();
    let limit = Limit::new("real", Quota::new(1, ms(50)).unwrap());
    for limiter in [Limiter::in_memory(), redis.limiter()] {
        let mut admitted = 0;
        weir_tests::until("the quota has come back twice", async || {
            admitted += burst(&limiter, &limit, &key(), 1).await;
            admitted == 3
        })
        .await;
    }
}

#[tokio::test]
async fn the_system_clock_serves_hosts_that_refuse_time() {
    let redis = Redis::start();
    redis.run("ACL SETUSER default -time");
    let limiter = patient().clock(Clock::system()).redis(redis.url()).unwrap();
    let limit = Limit::new("day", Quota::per_day(1));
    assert_eq!(charge(&limiter, &limit, 1).await.unwrap().decided_by(), DecidedBy::Redis);
    assert!(charge(&limiter, &limit, 1).await.is_err());
    assert!(charge(&redis.limiter(), &limit, 1).await.unwrap().store_error().is_some());
}

#[tokio::test]
async fn one_time_clients_do_not_free_a_busy_offender() {
    let limiter = Limiter::builder().max_memory(0).clock(clock()).in_memory();
    let limit = Limit::new("ip", Quota::per_day(1));
    limiter.check(&limit, &key()).await.unwrap();
    for n in 0..1_000_000 {
        limiter.check(&limit, &Key::id(n)).await.unwrap();
        assert!(n % 500 != 0 || limiter.check(&limit, &key()).await.is_err(), "forgotten after {n} others");
    }
    let mut kept = 0;
    for n in (0..1_000_000).step_by(100) {
        kept += 100 * (1 - limiter.peek(&limit, &Key::id(n)).await.unwrap().remaining());
    }
    assert!((20_000..60_000).contains(&kept), "8 MiB holds {kept} keys");
}
