//! The adjustments for Redis, through a shutdown and an outage.

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Fault, Logs, Redis, Relay, ms, patient, until};

use super::{hasty, is_exact};
use crate::limiter::{DAY, clock, key, remaining};

fn tokens() -> Limit {
    Limit::new("tokens", Quota::per_day(1000))
}

#[test]
fn nothing_is_lost_when_the_process_ends_after_a_flush() {
    let redis = Redis::start();
    let in_a_short_life = |work: &dyn Fn(Limiter) -> futures_util::future::BoxFuture<'static, u64>| {
        tokio::runtime::Runtime::new().unwrap().block_on(work(redis.limiter()))
    };
    for run in 0..30 {
        in_a_short_life(&|limiter| {
            Box::pin(async move {
                limiter.reserve(&tokens(), &Key::id(run), 400).await.unwrap().settle(900);
                limiter.flush().await;
                0
            })
        });
        let left = in_a_short_life(&|limiter| {
            Box::pin(async move { limiter.peek(&tokens(), &Key::id(run)).await.unwrap().remaining() })
        });
        assert_eq!(left, 100);
    }
}

#[tokio::test]
async fn a_flush_gives_back_what_leases_hold() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("api", Quota::per_day(100_000)));
    let (leased, mut sent) = (limit.clone().leased().unwrap(), 0);
    until("a lease pays", async || {
        sent += 1;
        limiter.check(&leased, &key()).await.unwrap().decided_by() == tower_weir::DecidedBy::Lease
    })
    .await;
    limiter.flush().await;
    assert_eq!(remaining(&redis.limiter_at(&clock), &limit).await, 100_000 - sent);
}

#[tokio::test]
async fn waiting_for_a_settlement_gives_how_the_key_then_stands() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        for (cost, left) in [(900, 100), (50, 950), (400, 600), (1500, 0)] {
            let reservation = limiter.reserve(&tokens(), &Key::id(cost), 400).await.unwrap();
            let usages = reservation.settle_and_wait(cost).await.unwrap();
            assert_eq!((usages.len(), usages[0].remaining(), usages[0].cost()), (1, left, cost));
            assert_eq!(
                reservation.settle_and_wait(1).await.unwrap()[0].remaining(),
                left,
                "the first call wins"
            );
        }
    }
}

async fn start_outage(limiter: &Limiter) {
    until("an outage has begun", async || {
        let _ = limiter.ping().await;
        limiter.health().servers()[0].state() == tower_weir::ServerState::Down
    })
    .await;
}

#[tokio::test]
async fn a_settlement_that_may_have_run_is_counted_and_never_sent_again() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let (redis, logs) = (Redis::start(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = patient().redis(relay.url()).unwrap();
    let reservation = limiter.reserve(&tokens(), &key(), 400).await.unwrap();
    relay.set(Fault::Cut);
    assert!(reservation.settle_and_wait(600).await.is_err());
    relay.set(Fault::None);
    limiter.flush().await;
    assert_eq!(remaining(&redis.limiter(), &tokens()).await, 400);
    assert!(recorder.handle().render().contains("weir_settlements_lost_total 1\n"));
    assert_eq!(logs.count("in_doubt=true"), 1);
}

#[tokio::test]
async fn a_settlement_is_given_up_when_its_window_has_ended() {
    let (mut redis, clock, logs) = (Redis::start(), ManualClock::new(ms(DAY)), Logs::capture());
    let limiter = patient().clock(clock.clone()).redis(redis.url()).unwrap();
    let reservation = limiter.reserve(&tokens(), &key(), 400).await.unwrap();
    redis.process.kill();
    start_outage(&limiter).await;
    reservation.settle(900);
    clock.advance(ms(DAY));
    limiter.flush().await;
    assert_eq!((limiter.health().owed(), logs.count("settlement_lost")), (0, 0));
    redis.restart();
    is_exact(&hasty(redis.url())).await;
    assert_eq!(remaining(&redis.limiter_at(&clock), &tokens()).await, 1000);
}

#[tokio::test]
async fn a_settlement_under_a_fixed_window_is_given_up_at_the_edge_of_that_window() {
    let (mut redis, clock, logs) = (Redis::start(), ManualClock::new(ms(DAY + 50_000)), Logs::capture());
    let limiter = patient().clock(clock.clone()).redis(redis.url()).unwrap();
    let limit = Limit::new("tokens", "1000/min fixed-window".parse().unwrap());
    let reservation = limiter.reserve(&limit, &key(), 400).await.unwrap();
    redis.process.kill();
    start_outage(&limiter).await;
    reservation.settle(900);
    clock.advance(ms(10_000));
    until("it is given up", async || logs.count("its window ended first") == 1).await;
}

#[tokio::test]
async fn a_buckets_settlement_is_kept_for_as_long_as_its_units_count() {
    let (mut redis, clock) = (Redis::start(), clock());
    let limiter = patient().clock(clock.clone()).redis(redis.url()).unwrap();
    let limit = Limit::new("tokens", "10/s burst 10000".parse().unwrap());
    let reservation = limiter.reserve(&limit, &key(), 1).await.unwrap();
    redis.process.kill();
    start_outage(&limiter).await;
    reservation.settle(5001);
    clock.advance(ms(2000));
    redis.restart();
    until("it is sent", async || limiter.health().owed() == 0).await;
    assert_eq!(remaining(&redis.limiter_at(&clock), &limit).await, 5000);
}
