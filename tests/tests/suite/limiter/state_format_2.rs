//! A billing period's history, and the migration of its count from a key of format 1.
//!
//! `tests/released/state-v2.txt` was written by the first release of format 2, and never changes.

use tower_weir::{Charge, Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, Released, Terms, ms, patient};

use super::{DAY, START, between, charge, clock, key, spent, time, used};

const VERSION_2: &str = include_str!("../../../released/state-v2.txt");
const OLD: &str = "rl:v1:{id:alice}:tokens:cm";
const MONTHS: [u64; 5] =
    [START - 52 * DAY, START - 21 * DAY, START + 9 * DAY, START + 40 * DAY, START + 70 * DAY];

fn old(redis: &Redis, operation: Released, cost: u64, now: u64) -> Result<u64, u64> {
    let edges = MONTHS[usize::from(now >= MONTHS[2])..].first_chunk().unwrap();
    operation.run(redis, OLD, 1000, Terms::BillingPeriod(*edges), cost, now)
}

fn month() -> Limit {
    Limit::new("tokens", Quota::per_month(1000))
}

#[tokio::test]
async fn the_first_write_moves_the_count_and_the_block_of_an_old_key() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    old(&redis, Released::Charge, 600, START).unwrap();
    old(&redis, Released::Block, 5000, START).unwrap_err();
    let top = async || limiter.top([month()], |limit, _| limit.quota(), |_| {}).await.unwrap().remove(0);
    assert_eq!(top().await.usages[0].used(), 600);
    assert_eq!(redis.keys(), [OLD], "a read moves nothing");

    assert_eq!(charge(&limiter, &month(), 1).await.unwrap_err().retry_after(), Some(ms(5000)));
    assert_eq!(redis.keys(), ["rl:v1:{id:alice}:tokens:bill"]);
    assert_eq!((top().await.keys, top().await.other_counters), (1, 0));

    clock.set(ms(START + 5000));
    charge(&limiter, &month(), 100).await.unwrap();
    assert_eq!(used(&limiter, &month()).await, 700);
    assert_eq!(spent(&limiter, &month(), MONTHS[1], MONTHS[2]).await, 700);
}

#[tokio::test]
async fn an_old_key_that_version_2_left_in_place_adds_only_what_changed_since() {
    for (operation, cost, expected) in
        [(Released::Peek, 1, 21), (Released::Force, 9, 30), (Released::Refund, 6, 15)]
    {
        let (redis, clock) = (Redis::start(), clock());
        let limiter = redis.limiter_at(&clock);
        redis.load(VERSION_2);
        old(&redis, operation, cost, START).unwrap_err();
        assert_eq!(used(&limiter, &month()).await, expected);
        charge(&limiter, &month(), 1).await.unwrap();
        assert!(!redis.get::<bool>(&format!("EXISTS {OLD}")));
        assert_eq!(used(&limiter, &month()).await, expected + 1);
    }
}

#[tokio::test]
async fn each_old_key_is_taken_over_once_however_the_plan_changes() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, start) = (redis.limiter_at(&clock), START - 200 * DAY);
    let cycle = Limit::new("tokens", between(1000, start, start + 365 * DAY));
    let edges = [0, 1, 2, 3].map(|n| start + n * 365 * DAY - 365 * DAY);
    Released::Charge
        .run(&redis, "rl:v1:{id:alice}:tokens:bw", 1000, Terms::BillingPeriod(edges), 300, START)
        .unwrap();
    old(&redis, Released::Charge, 20, START).unwrap();
    for limit in [&cycle, &month(), &cycle, &month()] {
        charge(&limiter, limit, 1).await.unwrap();
    }
    assert_eq!([used(&limiter, &cycle).await, used(&limiter, &month()).await], [324, 24]);
    // Nobody knows on which days the old count was made.
    let error = limiter.spent(&cycle, &key(), time(start)..time(start + 100 * DAY)).await.unwrap_err();
    assert!(error.to_string().contains("one sum"), "{error}");
}

#[tokio::test]
async fn an_old_count_of_the_cycle_before_stays_on_that_invoice() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let start = START - 28 * DAY;
    let edges = [0, 1, 2, 3].map(|n| start + n * 28 * DAY - 28 * DAY);
    let name = "rl:v1:{id:alice}:tokens:bw";
    Released::Charge.run(&redis, name, 1000, Terms::BillingPeriod(edges), 500, START - DAY).unwrap();

    let longer = Limit::new("tokens", between(1000, START, START + 31 * DAY));
    charge(&limiter, &longer, 900).await.unwrap();
    assert_eq!([spent(&limiter, &longer, start, START).await, used(&limiter, &longer).await], [500, 900]);
}

fn plans() -> [(Limit, Key); 2] {
    ["900/month in Europe/Berlin starts 15", "400/month credits 300 overage unlimited"]
        .map(|rate| (Limit::new("tokens", rate.parse().unwrap()), Key::id(rate.len())))
}

/// The traffic that made the fixture.
async fn history(limiter: &Limiter, clock: &ManualClock) {
    for turn in 0..120 {
        clock.set(ms(START + turn * turn * 400_001));
        for (limit, key) in plans() {
            limiter.record([Charge::new(&limit, &key).cost(turn % 7 * 3 + 1)]).await.unwrap();
            match turn {
                100 => limiter.reset(&limit, &key).await.unwrap(),
                119 => limiter.block(&limit, &key, ms(60_000)).await.unwrap(),
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn version_2_state_is_read_whole() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, witness) = (redis.limiter_at(&clock), patient().clock(clock.clone()).in_memory());
    redis.load(VERSION_2);
    history(&witness, &clock).await;
    for (limit, key) in plans() {
        let read = async |limiter: &Limiter| {
            let usage = limiter.peek(&limit, &key).await.unwrap();
            let spent = limiter.spent(&limit, &key, time(MONTHS[2])..time(MONTHS[3])).await.unwrap();
            (usage.used(), usage.credits(), usage.blocked_for(), spent)
        };
        assert_eq!(read(&limiter).await, read(&witness).await);
    }
}
