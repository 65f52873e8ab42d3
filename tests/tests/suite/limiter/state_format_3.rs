//! What state format 3 adds, and how it shares a Redis with instances of format 2.
//!
//! `tests/released/state-v3.txt` never changes once it is released.

use tower_weir::{Charge, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, Released, ms, until};

use super::{DAY, START, charge, clock, key, time, used};
use crate::outages::{has_caught_up, is_marked};

const VERSION_3: &str = include_str!("../../../released/state-v3.txt");
const NAME: &str = "rl:v1:{id:alice}:tokens:bill";
const MONTHS: [u64; 4] = [START - 52 * DAY, START - 21 * DAY, START + 9 * DAY, START + 40 * DAY];

fn plan() -> Limit {
    Limit::new("tokens", "100/month credits 50".parse().unwrap())
}

fn event() -> [Charge; 1] {
    [Charge::new(&plan(), &key()).cost(40).once("event-17")]
}

fn old(redis: &Redis, operation: Released, cost: u64, clock: &ManualClock) -> (bool, u64, u64) {
    operation.run_v2(redis, NAME, [100, 50], MONTHS, cost, clock.now().as_millis() as u64)
}

/// The traffic that made the fixture. Redis loses 70 units, which are restored, and an event then adds 40.
async fn history(redis: &Redis, limiter: &Limiter, clock: &ManualClock) {
    charge(limiter, &plan(), 70).await.unwrap();
    clock.advance(ms(1000));
    is_marked(redis).await;
    clock.advance(ms(DAY));
    redis.run("FLUSHALL");
    until("the count is restored", async || redis.get(&format!("EXISTS {NAME}"))).await;
    has_caught_up(limiter).await;
    limiter.record(event()).await.unwrap();
    limiter.unblock(&plan(), &key()).await.unwrap();
}

#[tokio::test]
async fn version_3_state_is_written_as_it_was() {
    let (redis, clock) = (Redis::start(), clock());
    history(&redis, &redis.limiter_at(&clock), &clock).await;
    let mut names: Vec<String> = redis.get("KEYS *alice*");
    names.push("rl:v1:{global}:lifts".to_owned());
    assert_eq!(redis.dump(names), VERSION_3);
}

#[tokio::test]
async fn version_3_state_is_read_whole() {
    let (redis, clock) = (Redis::start(), clock());
    redis.load(VERSION_3);
    clock.advance(ms(2 * DAY));
    let limiter = redis.limiter_at(&clock);
    let usage = limiter.record(event()).await.unwrap().remove(0);
    assert_eq!((usage.used(), usage.credits_spent()), (100, 10));
    let report = limiter.report(&plan(), &key(), time(MONTHS[1])..time(MONTHS[2])).await.unwrap();
    assert_eq!((report.units(), report.credits(), report.restored()), (30, 10, 70));
}

#[tokio::test]
async fn instances_of_version_2_share_the_count_and_the_credits() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    for turn in 1..=7 {
        clock.advance(ms(DAY));
        charge(&limiter, &plan(), 10).await.unwrap();
        let total: u64 = 20 * turn;
        assert_eq!(
            old(&redis, Released::Charge, 10, &clock),
            (true, total.min(100), total.saturating_sub(100))
        );
    }
    assert_eq!(charge(&limiter, &plan(), 10).await.unwrap().remaining(), Some(0));
    assert!(!old(&redis, Released::Charge, 1, &clock).0);

    let report = async |start| limiter.report(&plan(), &key(), time(start)..time(MONTHS[3])).await.unwrap();
    let month = report(MONTHS[1]).await;
    assert_eq!((month.units(), month.credits(), month.undated_credits()), (100, 30, 20));
    assert_eq!(report(MONTHS[2]).await.undated_credits(), 0);
}

#[tokio::test]
async fn an_instance_of_version_2_keeps_what_was_restored() {
    let (redis, clock) = (Redis::start(), clock());
    redis.load(VERSION_3);
    clock.advance(ms(2 * DAY));
    assert!(old(&redis, Released::Charge, 5, &clock).0);
    let larger = plan().with_quota(Quota::per_month(1000));
    assert_eq!(used(&redis.limiter_at(&clock), &larger).await, 105);
}
