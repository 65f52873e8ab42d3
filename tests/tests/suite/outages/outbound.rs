//! In an outage, the workers that call another service divide its limit among them.

use futures_util::FutureExt;
use tower_weir::{Charge, Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, ms, until};

use super::knows_of_outage;
use crate::limiter::clock;

/// Four workers that have each made a call, and learned of the others, before Redis stops.
async fn workers(limit: &Limit, clock: &ManualClock) -> Vec<Limiter> {
    let mut redis = Redis::start();
    let workers = Vec::from_iter((0..4).map(|_| redis.limiter_at(clock)));
    for worker in &workers {
        worker.until_ready(limit, &Key::id(fastrand::u64(..))).await.unwrap();
    }
    // Each has a share of 30 bytes after a header of 12, and the second number in it rises with each renewal.
    let renewals = || {
        let state: Vec<u8> = redis.get("GET rl:v1:{global}:weir-callers/partner:cc");
        Vec::from_iter(state.get(12..).unwrap_or_default().chunks(30).map(|share| share[6]))
    };
    until("all are counted", async || renewals().len() == 4).await;
    let latest = renewals().into_iter().max().unwrap();
    until("all have learned that", async || renewals().iter().all(|renewal| *renewal > latest + 1)).await;
    redis.process.kill();
    for worker in &workers {
        knows_of_outage(worker).await;
    }
    workers
}

/// The units that leave in so many seconds, when every worker always has a call of this `cost` ready.
fn sent(workers: &[Limiter], limit: &Limit, cost: u64, clock: &ManualClock, seconds: u64) -> u64 {
    let mut units = 0;
    for _ in 0..seconds * 100 {
        for worker in workers {
            while let Some(allowed) =
                worker.until_all_ready([Charge::new(limit, &Key::global()).cost(cost)]).now_or_never()
            {
                units += allowed.map(|_| cost).unwrap();
            }
        }
        clock.advance(ms(10));
    }
    units
}

#[tokio::test]
async fn the_rate_holds_with_nothing_to_set_and_keeps_its_fractions() {
    for (rate, cost, expected) in [
        ("10/s", 1, 400),
        ("1/s", 1, 40),
        ("10/s", 5, 400),
        ("10/s burst 20", 1, 416),
        ("10/s leaky-bucket burst 5", 1, 400),
    ] {
        let (limit, clock) = (Limit::new("partner", rate.parse().unwrap()), clock());
        let workers = workers(&limit, &clock).await;
        assert_eq!(sent(&workers, &limit, cost, &clock, 40), expected, "{rate}, cost {cost}");
    }
}

#[tokio::test]
async fn what_is_left_of_a_month_is_divided_and_rounded_down() {
    let (limit, clock) = (Limit::new("partner", Quota::per_month(103)), clock());
    assert_eq!(sent(&workers(&limit, &clock).await, &limit, 1, &clock, 1), 100);
}

#[tokio::test]
async fn a_call_from_an_outage_is_settled_against_the_workers_own_part() {
    let (limit, clock) = (Limit::new("partner", Quota::per_second(10)), clock());
    let workers = workers(&limit, &clock).await;
    let allowed = workers[0].until_ready(&limit, &Key::global()).await.unwrap();
    let usages = allowed.reservation("partner").settle_and_wait(1).await.unwrap();
    assert_eq!(usages[0].remaining(), 0);
}
