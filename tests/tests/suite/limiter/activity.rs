//! What instances publish of their refusals.

use std::time::Duration;

use tower_weir::{Charge, Key, Limit, Limiter, Quota, internal};
use weir_tests::{Fault, Redis, Relay, ms, patient, until};

use super::{DAY, burst, clock, key};

const QUARTER: Duration = Duration::from_secs(900);

fn closed(name: &str) -> Limit {
    Limit::new(name, Quota::per_day(0)).per_instance()
}

async fn refuse(limiter: &Limiter, limit: &Limit, key: &Key, times: usize) {
    for _ in 0..times {
        limiter.check(limit, key).await.unwrap_err();
    }
}

async fn refusals(limiter: &Limiter, since: Duration) -> Vec<(String, u64)> {
    let activity = internal::activity(limiter, since, &[]).await.unwrap().unwrap();
    activity.refusals.iter().map(|one| (format!("{} {}", one.limit, one.key), one.total)).collect()
}

/// Publishing waits only briefly, so on a busy machine it can take several tries.
async fn publishes(limiter: &Limiter, since: Duration, expected: &[(&str, u64)]) {
    let expected = Vec::from_iter(expected.iter().map(|(name, total)| ((*name).to_owned(), *total)));
    until(&format!("Redis has {expected:?}"), async || {
        limiter.flush().await;
        refusals(limiter, since).await == expected
    })
    .await;
}

#[tokio::test]
async fn the_heaviest_keys_are_found_in_a_flood_and_no_count_is_too_high() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter_at(&clock()), closed("api"));
    for number in 0..60_000 {
        refuse(&limiter, &limit, &Key::id(number), 1).await;
        // The heavy keys come only once the table is full.
        if number >= 20_000 && number % 10 == 0 {
            refuse(&limiter, &limit, &Key::id(format!("heavy-{}", number / 10 % 10)), 1).await;
        }
    }
    until("it is all published", async || {
        limiter.flush().await;
        let activity = internal::activity(&limiter, QUARTER, &[]).await.unwrap().unwrap();
        activity.limits.values().flatten().map(|totals| totals.refused).sum::<u64>() == 64_000
    })
    .await;
    let found = refusals(&limiter, QUARTER).await;
    assert!(
        found[..10].iter().all(|(name, total)| name.contains("heavy") && (380..=400).contains(total)),
        "{found:?}"
    );
    assert!(found[10..].iter().all(|(_, total)| *total == 1));
}

#[tokio::test]
async fn activity_lasts_for_a_day_and_a_bucket_that_is_used_again_starts_empty() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, limit) = (redis.limiter_at(&clock), closed("log in"));
    refuse(&limiter, &limit, &key(), 3).await;
    publishes(&limiter, QUARTER, &[("log in id:alice", 3)]).await;
    clock.advance(ms(910_000 + 2500));
    refuse(&limiter, &limit, &key(), 4).await;
    publishes(&limiter, QUARTER, &[("log in id:alice", 4)]).await;
    publishes(&limiter, ms(3_600_000), &[("log in id:alice", 7)]).await;
    clock.advance(ms(DAY - 2_000_000));
    publishes(&limiter, ms(DAY), &[("log in id:alice", 7)]).await;
    assert_eq!(refusals(&limiter, ms(3_600_000)).await, []);
    clock.advance(ms(3_000_000));
    assert_eq!(refusals(&limiter, ms(DAY)).await, []);
}

#[tokio::test]
async fn a_bucket_has_a_fixed_size_whatever_the_keys_and_limits() {
    let (redis, clock) = (Redis::start(), clock());
    for instance in 0..3 {
        let limiter = redis.limiter_at(&clock);
        for number in 0..500 {
            let limit = closed(&format!("{instance}{number:063}"));
            refuse(&limiter, &limit, &Key::id(format!("{number:057}")), 1).await;
        }
        until("it has published", async || {
            limiter.flush().await;
            internal::activity(&limiter, QUARTER, &[]).await.unwrap().unwrap().instances.len() > instance
        })
        .await;
    }
    let names: Vec<String> = redis.get("KEYS *activity*");
    assert_eq!(names.len(), 4);
    for name in names {
        assert!(
            redis.get::<u64>(&format!("STRLEN {name}")) <= 32_100
                && redis.get::<i64>(&format!("PTTL {name}")) > 0
        );
    }
}

#[tokio::test]
async fn refusals_in_an_outage_arrive_once_after_it() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, limit) = (Limiter::redis(relay.url()).unwrap(), closed("api"));
    refuse(&limiter, &limit, &key(), 1).await;
    publishes(&limiter, QUARTER, &[("api id:alice", 1)]).await;
    for fault in [Fault::Cut, Fault::Silence] {
        relay.set(fault);
        refuse(&limiter, &limit, &key(), 2).await;
        limiter.flush().await;
    }
    relay.set(Fault::None);
    let reader = redis.limiter();
    until("all have arrived", async || {
        limiter.flush().await;
        refusals(&reader, QUARTER).await[0].1 >= 5
    })
    .await;
    assert_eq!(refusals(&reader, QUARTER).await[0].1, 5);
}

#[tokio::test]
async fn only_the_key_that_is_over_a_limit_is_named() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = patient().clock(clock).redis(redis.url()).unwrap();
    let (small, large) = (Limit::new("small", Quota::per_day(1)), Limit::new("large", Quota::per_day(99)));
    for _ in 0..3 {
        let _ = limiter.check_all([Charge::new(&small, &key()), Charge::new(&large, &Key::global())]).await;
    }
    let pool = Limit::new("pool", "1/day burst 4".parse().unwrap());
    limiter
        .check_all([Charge::new(&pool, &Key::global()).cost(5).fair_to(&Key::id("tenant"), 1)])
        .await
        .unwrap_err();
    assert_eq!(burst(&limiter, &large, &key(), 5).await, 5);
    publishes(&limiter, QUARTER, &[("small id:alice", 2), ("pool id:tenant", 1)]).await;
}
