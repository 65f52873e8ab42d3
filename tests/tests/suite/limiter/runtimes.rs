use futures_util::FutureExt;
use tokio::runtime::{Builder, Runtime};
use tower_weir::{DecidedBy, Limit, Limiter, Quota, StoreErrorKind};
use weir_tests::{Redis, block_until, ms, until};

use super::{charge, key, remaining};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn limit() -> Limit {
    Limit::new("day", Quota::per_day(10))
}

#[test]
fn a_limiter_outlives_its_runtimes() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    for left in [9, 8, 7] {
        assert_eq!(runtime().block_on(charge(&limiter, &limit(), 1)).unwrap().remaining(), Some(left));
    }
}

#[test]
fn without_a_runtime_memory_works_and_redis_follows_the_policy() {
    let allowed = charge(&Limiter::in_memory(), &limit(), 1).now_or_never().unwrap().unwrap();
    assert_eq!((allowed.remaining(), allowed.decided_by()), (Some(9), DecidedBy::Local));
    let allowed = charge(&Redis::start().limiter(), &limit(), 1).now_or_never().unwrap().unwrap();
    assert!(allowed.store_error().unwrap().to_string().contains("tokio runtime"));
}

#[test]
fn a_runtime_without_timers_gets_an_error_that_names_them() {
    let (redis, runtime) = (Redis::start(), Builder::new_current_thread().enable_io().build().unwrap());
    let allowed = runtime.block_on(charge(&redis.limiter(), &limit(), 1)).unwrap();
    assert!(allowed.store_error().unwrap().to_string().contains("time enabled"));
}

#[test]
fn a_settlement_from_a_plain_thread_arrives() {
    let (redis, runtime) = (Redis::start(), runtime());
    let limiter = redis.limiter();
    runtime.block_on(limiter.reserve(&limit(), &key(), 8)).unwrap().settle(3);
    assert_eq!(runtime.block_on(remaining(&limiter, &limit())), 7);
}

#[test]
fn a_runtime_that_stands_still_neither_hangs_nor_waves_through_a_request_on_another() {
    let (redis, idle) = (Redis::start(), runtime());
    let limiter = Limiter::builder().timeout(ms(100)).redis(redis.url()).unwrap();
    idle.block_on(charge(&limiter, &limit(), 1)).unwrap();
    let allowed = runtime().block_on(charge(&limiter, &limit(), 1)).unwrap();
    assert_eq!(allowed.store_error().unwrap().kind(), StoreErrorKind::Overloaded);
    assert_eq!(allowed.decided_by(), DecidedBy::Local, "a stall must not open the gate");
}

#[test]
fn the_driver_moves_from_an_idle_runtime_to_a_live_one() {
    let (redis, idle, live) = (Redis::start(), runtime(), runtime());
    let limiter = Limiter::builder().timeout(ms(400)).redis(redis.url()).unwrap();
    let plenty = Limit::new("plenty", Quota::per_day(1000));
    for runtime in [&idle, &live, &idle] {
        let decided_by = || runtime.block_on(charge(&limiter, &plenty, 1)).unwrap().decided_by();
        let decisions = Vec::from_iter((0..10).map(|_| decided_by()));
        assert!(decisions.contains(&DecidedBy::Redis), "{decisions:?}");
    }
}

#[tokio::test]
async fn tasks_and_connections_end_with_the_last_handle() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    limiter.reserve(&limit(), &key(), 8).await.unwrap().settle(3);
    drop(limiter);
    until("no task is left", async || tokio::runtime::Handle::current().metrics().num_alive_tasks() == 0)
        .await;
    block_until("only the test is connected", || redis.number("connected_clients") == 1.0);
    assert_eq!(remaining(&redis.limiter(), &limit()).await, 7, "the last settlement still went out");
}
