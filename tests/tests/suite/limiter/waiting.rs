use std::sync::Arc;

use futures_util::{FutureExt, future::join_all};
use metrics_exporter_prometheus::PrometheusBuilder;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower_weir::{Charge, DecidedBy, FailurePolicy, Key, Limit, Limiter, Quota};
use weir_tests::{Redis, ms, patient, until};

use super::{clock, following_clock, key, remaining};

fn paused() -> (Limiter, Instant) {
    (Limiter::builder().clock(following_clock()).in_memory(), Instant::now())
}

fn limit(name: &str, rate: &str) -> Limit {
    Limit::new(name, rate.parse().unwrap())
}

/// The second at which the charges were made.
async fn second(limiter: &Limiter, start: Instant, limits: &[&Limit]) -> u64 {
    limiter.until_all_ready(limits.iter().map(|limit| Charge::new(limit, &key()))).await.unwrap();
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_a_try_is_no_denial() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    for (rate, expected) in [
        ("2/s", [0, 0, 1, 1, 2]),
        ("1/s burst 2", [0, 0, 1, 2, 3]),
        ("1/s leaky-bucket burst 9", [0, 1, 2, 3, 4]),
    ] {
        let ((limiter, start), limit) = (paused(), limit("a", rate).block_for(ms(60_000)).unwrap());
        let limits = [&limit];
        assert_eq!(join_all((0..5).map(|_| second(&limiter, start, &limits))).await, expected, "{rate}");
    }
    let text = recorder.handle().render();
    assert!(text.contains(r#"outcome="allowed"} 15"#) && !text.contains("denied"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_cancelled_anywhere_in_the_line_costs_nothing() {
    for cancelled in 0..3 {
        let ((limiter, start), limit) = (paused(), limit("a", "1/s"));
        limiter.check(&limit, &key()).await.unwrap();
        let limits = [&limit];
        let wait =
            |n| timeout(ms(if n == cancelled { 500 } else { 60_000 }), second(&limiter, start, &limits));
        let served = Vec::from_iter(join_all((0..3).map(wait)).await.into_iter().flatten());
        assert_eq!(served, [1, 2]);
    }
}

#[tokio::test]
async fn a_waiter_that_is_cancelled_while_redis_decides_is_refunded() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), limit("a", "5/day"));
    assert!(limiter.until_ready(&limit, &key()).now_or_never().is_none());
    limiter.flush().await;
    assert_eq!(remaining(&limiter, &limit).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_can_never_fit_fails_at_once_even_behind_others() {
    let ((limiter, start), limit) = (paused(), limit("a", "2/min"));
    let (limits, too_large) = ([&limit], [Charge::new(&limit, &key()).cost(3)]);
    let refused =
        async { (limiter.until_all_ready(too_large).await.unwrap_err().retry_after(), start.elapsed()) };
    let (_, refused) =
        tokio::join!(biased; join_all((0..3).map(|_| second(&limiter, start, &limits))), refused);
    assert_eq!(refused, (None, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_for_a_slow_key_does_not_hold_up_a_shared_limit() {
    let ((limiter, start), slow, shared) = (paused(), limit("slow", "1/min"), limit("shared", "1/s"));
    let charges: [&[&Limit]; 5] =
        [&[&slow, &shared], &[&slow, &shared], &[&slow, &shared], &[&shared], &[&shared]];
    assert_eq!(join_all(charges.map(|limits| second(&limiter, start, limits))).await, [0, 60, 120, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_needs_two_busy_limits_does_not_starve() {
    let ((limiter, start), one, other) = (paused(), limit("one", "1/2s"), limit("other", "1/3s"));
    let busy = async |limit| loop {
        second(&limiter, start, &[limit]).await;
    };
    let both = async {
        sleep(ms(500)).await;
        second(&limiter, start, &[&one, &other]).await
    };
    tokio::select! {
        at = both => assert!(at <= 6, "{at}"),
        _ = join_all([busy(&one), busy(&other)]) => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_that_starts_during_the_wait_holds_every_waiter_until_it_is_lifted() {
    for (lifts, expected) in [(false, [0, 30, 31]), (true, [0, 7, 8])] {
        let ((limiter, start), limit) = (paused(), limit("a", "1/s"));
        let block = async {
            sleep(ms(500)).await;
            limiter.block(&limit, &key(), ms(30_000)).await.unwrap();
            sleep(ms(7000)).await;
            if lifts {
                limiter.reset(&limit, &key()).await.unwrap();
            }
        };
        let limits = [&limit];
        assert_eq!(
            tokio::join!(join_all((0..3).map(|_| second(&limiter, start, &limits))), block).0,
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_freed_slot_goes_to_the_next_waiter_at_once() {
    let ((limiter, start), limit) = (paused(), Limit::new("a", Quota::concurrent(1)));
    let work = async || {
        let _slot = limiter.until_ready(&limit, &key()).await.unwrap();
        sleep(ms(30)).await;
    };
    join_all([work(), work(), work()]).await;
    assert_eq!(start.elapsed(), ms(90));
}

#[tokio::test]
async fn an_outage_during_the_wait_throttles_locally_or_fails_closed() {
    for policy in [FailurePolicy::Open, FailurePolicy::Closed] {
        let (mut redis, clock) = (Redis::start(), clock());
        let (limiter, limit) = (redis.limiter_at(&clock), limit("a", "1/100ms").on_failure(policy));
        limiter.check(&limit, &key()).await.unwrap();
        let calls_before = redis.decision_calls();
        let results = Arc::new(Mutex::new(Vec::new()));
        for _ in 0..3 {
            let (limiter, limit, results) = (limiter.clone(), limit.clone(), results.clone());
            tokio::spawn(async move {
                let result = limiter.until_ready(&limit, &key()).await;
                results.lock().push(
                    result.map(|allowed| allowed.decided_by()).map_err(|denied| denied.status().as_u16()),
                );
            });
        }
        until("they are waiting", async || redis.decision_calls() > calls_before).await;
        redis.process.kill();
        clock.advance(ms(100));
        let expected =
            if policy == FailurePolicy::Open { vec![Ok(DecidedBy::Local)] } else { vec![Err(503); 3] };
        until("the policy applies", async || results.lock().len() >= expected.len()).await;
        sleep(ms(300)).await;
        assert_eq!(*results.lock(), expected);
    }
}

#[tokio::test]
async fn ten_thousand_waiters_cost_a_few_calls_for_each_admission() {
    let redis = Redis::start();
    let (limiter, limit, served) =
        (redis.limiter(), limit("a", "40/s burst 1"), Arc::new(Mutex::new(Vec::new())));
    for n in 0..10_000 {
        let (limiter, limit, served) = (limiter.clone(), limit.clone(), served.clone());
        tokio::spawn(async move {
            limiter.until_ready(&limit, &key()).await.unwrap();
            served.lock().push(n);
        });
    }
    let count = || served.lock().len();
    until("the line has formed", async || count() >= 60).await;
    let (calls, first) = (redis.decision_calls(), count());
    until("more are served", async || count() >= first + 40).await;
    assert!(redis.decision_calls() - calls <= 4 * (count() - first) as u64);
    assert!(served.lock()[first..].is_sorted());
}

#[tokio::test(flavor = "multi_thread")]
async fn no_instance_starves() {
    let redis = Redis::start();
    let distant = weir_tests::Relay::start(redis.port, weir_tests::Fault::Delay(ms(10), ms(0)));
    let limiters =
        [redis.limiter(), redis.limiter(), redis.limiter(), patient().redis(distant.url()).unwrap()];
    let (limit, served) = (limit("a", "20/s burst 1"), Mutex::new([0; 4]));
    let call = async |instance: usize| {
        while served.lock().iter().any(|count| *count < 5) {
            limiters[instance].until_ready(&limit, &Key::global()).await.unwrap();
            served.lock()[instance] += 1;
            assert!(served.lock().iter().sum::<u32>() < 300, "{served:?}");
        }
    };
    join_all((0..12).map(|n| call(n % 4))).await;
}
