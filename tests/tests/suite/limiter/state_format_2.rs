//! A bill's history, and how it shares its count with the keys of format 1.
//!
//! `tests/released/state-v2.txt` was written by the first release of format 2, and never changes.

use fastrand::Rng;
use tower_weir::{Charge, Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, Released, Terms, ms, patient};

use super::{DAY, START, between, charge, clock, key, spent, time, used};

const OLD: &str = "rl:v1:{id:alice}:tokens:cm";
const MONTHS: [u64; 5] =
    [START - 52 * DAY, START - 21 * DAY, START + 9 * DAY, START + 40 * DAY, START + 70 * DAY];

fn old(redis: &Redis, operation: Released, cost: u64, now: u64) -> Result<u64, u64> {
    let edges = MONTHS[usize::from(now >= MONTHS[2])..].first_chunk().unwrap();
    operation.run(redis, OLD, 1000, Terms::Bill(*edges), cost, now)
}

fn month() -> Limit {
    Limit::new("tokens", Quota::per_month(1000))
}

#[tokio::test]
async fn old_and_new_instances_charge_one_key_in_turn() {
    let (redis, clock) = (Redis::start(), clock());
    for seed in 0..12 {
        redis.run("FLUSHALL");
        let (rng, limiter) = (&mut Rng::with_seed(seed), redis.limiter_at(&clock));
        let mut totals = [0, 0];
        old(&redis, Released::Force, 1, START).unwrap_err();
        totals[0] += 1;
        for turn in 1..=200 {
            let (now, cost) = (START + turn * DAY / 10, rng.u64(1..30));
            clock.set(ms(now));
            let total = &mut totals[usize::from(now >= MONTHS[2])];
            let (fits, units) = (*total + cost <= 1000, [Charge::new(&month(), &key()).cost(cost)]);
            // The old script forgets a window as the next begins, so a new instance has the last word in each.
            let choice = if now + DAY / 10 == MONTHS[2] { 9 } else { rng.u8(..10) };
            let seen = match choice {
                0 => old(&redis, Released::Refund, cost, now).unwrap_err(),
                1 => limiter.refund(units).await.unwrap()[0].used(),
                2..=5 => old(&redis, Released::Charge, cost, now).unwrap_or_else(|used| used),
                _ => {
                    assert_eq!(limiter.check_all(units).await.is_ok(), fits);
                    used(&limiter, &month()).await
                }
            };
            *total = if choice < 2 { total.saturating_sub(cost) } else { *total + cost * u64::from(fits) };
            assert_eq!(seen, *total, "seed {seed}, turn {turn}, choice {choice}");
        }
        let invoices =
            [spent(&limiter, &month(), MONTHS[1], MONTHS[2]).await, used(&limiter, &month()).await];
        assert_eq!(invoices, totals, "seed {seed}");
    }
}

#[tokio::test]
async fn blocks_are_shared_and_the_old_key_is_left_to_expire() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    old(&redis, Released::Charge, 600, START).unwrap();
    old(&redis, Released::Block, 5000, START).unwrap_err();
    redis.run(&format!("PEXPIRE {OLD} 600000"));
    let top = async || limiter.top([month()], |limit, _| limit.quota(), |_| {}).await.unwrap().remove(0);
    assert_eq!(top().await.usages[0].used(), 600);
    assert_eq!(charge(&limiter, &month(), 1).await.unwrap_err().retry_after(), Some(ms(5000)));
    assert_eq!((top().await.keys, top().await.other_counters), (1, 0));

    limiter.unblock(&month(), &key()).await.unwrap();
    assert_eq!(old(&redis, Released::Peek, 1, START), Err(600));
    charge(&limiter, &month(), 100).await.unwrap();
    assert!(redis.get::<u64>(&format!("PTTL {OLD}")) <= 600_000);
    assert_eq!(old(&redis, Released::Charge, 1, START), Ok(701));
    limiter.reset(&month(), &key()).await.unwrap();
    assert_eq!(old(&redis, Released::Charge, 2, START), Ok(2));
    limiter.block(&month(), &key(), ms(10)).await.unwrap();
    assert_eq!(old(&redis, Released::Charge, 2, START), Err(2));

    // Once the old key has gone, one that is made again counts from nothing.
    clock.set(ms(START + 200));
    redis.run(&format!("DEL {OLD}"));
    charge(&limiter, &month(), 1).await.unwrap();
    assert!(!redis.get::<bool>(&format!("EXISTS {OLD}")));
    old(&redis, Released::Charge, 1, START + 200).unwrap();
    assert_eq!(
        (used(&limiter, &month()).await, spent(&limiter, &month(), MONTHS[1], MONTHS[2]).await),
        (4, 705)
    );
}

#[tokio::test]
async fn each_old_key_is_taken_over_once_however_the_plan_changes() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, start) = (redis.limiter_at(&clock), START - 200 * DAY);
    let cycle = Limit::new("tokens", between(1000, start, start + 365 * DAY));
    let edges = [0, 1, 2, 3].map(|n| start + n * 365 * DAY - 365 * DAY);
    Released::Charge.run(&redis, "rl:v1:{id:alice}:tokens:bw", 1000, Terms::Bill(edges), 300, START).unwrap();
    old(&redis, Released::Charge, 20, START).unwrap();
    for limit in [&cycle, &month(), &cycle, &month()] {
        charge(&limiter, limit, 1).await.unwrap();
    }
    assert_eq!([used(&limiter, &cycle).await, used(&limiter, &month()).await], [324, 24]);
    // Nobody knows on which days the old count was made.
    assert_eq!(spent(&limiter, &cycle, start, start + 100 * DAY).await, 0);
}

#[tokio::test]
async fn cycles_that_change_during_an_upgrade_bill_nothing_twice_and_hide_no_period() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let cycle = |start: u64, days: u64| Limit::new("tokens", between(1000, start, start + days * DAY));
    let by_old = |start: u64, days: u64, cost, now| {
        let edges = [0, 1, 2, 3].map(|n| start + n * days * DAY - days * DAY);
        Released::Charge
            .run(&redis, "rl:v1:{id:alice}:tokens:bw", 1000, Terms::Bill(edges), cost, now)
            .unwrap();
    };
    let (short, long, upgraded) = (START - 28 * DAY, cycle(START, 31), cycle(START + DAY, 30));
    by_old(short, 28, 500, START - DAY);
    charge(&limiter, &long, 900).await.unwrap();
    assert_eq!(spent(&limiter, &long, short, START).await, 500);

    clock.set(ms(START + 2 * DAY));
    by_old(START, 31, 1, START + 2 * DAY);
    charge(&limiter, &upgraded, 10).await.unwrap();
    assert_eq!([used(&limiter, &upgraded).await, used(&limiter, &long).await], [10, 911]);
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
async fn version_2_state_is_written_as_it_was_and_read_whole() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, witness) = (redis.limiter_at(&clock), patient().clock(clock.clone()).in_memory());
    old(&redis, Released::Charge, 20, START).unwrap();
    charge(&limiter, &month(), 1).await.unwrap();
    history(&limiter, &clock).await;
    let line = |name: &String| {
        let bytes: Vec<u8> = redis.get(&format!("GET {name}"));
        format!("{name} {}\n", String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
    };
    let mut lines = Vec::from_iter(redis.keys().iter().map(line));
    lines.sort();
    assert_eq!(lines.concat(), include_str!("../../../released/state-v2.txt"));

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
