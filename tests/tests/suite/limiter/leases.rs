use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::{Builder, Runtime};
use tower_weir::{Algorithm, Charge, DecidedBy, FailurePolicy, Key, Limit, Limiter, ManualClock, Quota};
use weir_tests::{ALGORITHMS, Fault, Redis, Relay, ms, patient, quota, until};

use super::{
    DAY, START, burst, charge, clock,
    inputs::says,
    key,
    properties::{bound, busiest},
    remaining,
};

fn leased(quota: Quota) -> Limit {
    Limit::new("leased", quota).leased().unwrap()
}

/// Sends requests until one is paid from a lease, and gives how many were admitted.
async fn warm_up(limiter: &Limiter, limit: &Limit) -> u64 {
    let mut admitted = 0;
    until("a lease is held", async || {
        admitted += 1;
        charge(limiter, limit, 1).await.unwrap().decided_by() == DecidedBy::Lease
    })
    .await;
    admitted
}

/// An instance with a runtime of its own. Dropping it is a crash: nothing is given back.
struct Instance(Limiter, Runtime);

/// Four instances under uneven load, of which the busiest is killed half way. Gives each admission's
/// time and cost, and how many came from leases.
fn simulate(redis: &Redis, clock: &ManualClock, limit: &Limit, rng: &mut Rng) -> (Vec<(u64, u64)>, usize) {
    let start =
        |_| Instance(redis.limiter_at(clock), Builder::new_current_thread().enable_all().build().unwrap());
    let mut instances: Vec<Instance> = (0..4).map(start).collect();
    let (key, mut admissions, mut from_leases) = (Key::id(rng.u64(..)), Vec::new(), 0);
    let period = limit.quota().period().as_millis() as u64;
    for tick in 0..600 {
        clock.advance(ms(rng.u64(..=period / 100)));
        instances.truncate(if tick < 300 { 4 } else { 3 });
        for (n, Instance(limiter, runtime)) in instances.iter().enumerate() {
            let lull = (tick / 40 + n) % 4 == 0;
            for _ in 0..if lull { 0 } else { rng.usize(..=1 << n) } {
                let cost = rng.u64(1..=3);
                if let Ok(allowed) =
                    runtime.block_on(limiter.check_all([Charge::new(limit, &key).cost(cost)]))
                {
                    admissions.push((clock.now().as_millis() as u64, cost));
                    from_leases += usize::from(allowed.decided_by() == DecidedBy::Lease);
                }
            }
            runtime.block_on(tokio::task::yield_now());
        }
    }
    (admissions, from_leases)
}

fn assert_within_bound(quota: Quota, admissions: &[(u64, u64)], context: &str) {
    let period = quota.period().as_millis() as u64;
    let most = busiest(admissions, period - (period / 10).min(1000));
    assert!(most <= bound(quota), "{context}: {most} under {quota:?}");
    if quota.algorithm() == Algorithm::FixedWindow {
        for window in admissions.chunk_by(|a, b| a.0 / period == b.0 / period) {
            assert!(window.iter().map(|(_, units)| units).sum::<u64>() <= quota.limit(), "{context}");
        }
    }
}

#[test]
fn four_instances_with_one_killed_never_pass_the_bound() {
    let (redis, clock) = (Redis::start(), clock());
    for algorithm in &ALGORITHMS[..5] {
        let quota = quota(*algorithm, 1000, 10_000);
        let (admissions, from_leases) = simulate(&redis, &clock, &leased(quota), &mut Rng::with_seed(7));
        assert_within_bound(quota, &admissions, "");
        assert!(from_leases > 100, "{algorithm}: only {from_leases} came from leases");
        assert!(busiest(&admissions, 10_000) >= 800, "{algorithm}: the quota went unused");
    }
}

#[test]
fn the_bound_holds_for_any_quota_and_load() {
    let (redis, clock, mut from_leases) = (Redis::start(), clock(), 0);
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let quota = quota(ALGORITHMS[seed as usize % 5], rng.u64(50..2500), rng.u64(200..12_000));
        let (admissions, leased) = simulate(&redis, &clock, &leased(quota), rng);
        assert_within_bound(quota, &admissions, &format!("seed {seed}"));
        from_leases += leased;
    }
    assert!(from_leases > 2000);
}

#[tokio::test]
async fn a_busy_key_pays_first_rarely_asks_and_gives_back_the_rest() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), leased(Quota::per_day(10_000_000)));
    let mut admitted = warm_up(&limiter, &limit).await;
    let before = redis.script_calls();
    for _ in 0..20_000 {
        charge(&limiter, &limit, 1).await.unwrap();
        admitted += 1;
        tokio::task::yield_now().await;
    }
    assert!(redis.script_calls() - before < 2000);
    assert!(10_000_000 - remaining(&limiter, &limit).await >= admitted);
    until("the rest is back", async || 10_000_000 - remaining(&limiter, &limit).await == admitted).await;
}

#[tokio::test]
async fn a_quiet_key_and_a_low_quota_lease_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    for (size, pause) in [(10_000, 200), (15, 0)] {
        let limit = Limit::new(size.to_string(), Quota::per_day(size)).leased().unwrap();
        for used in 1..=15 {
            clock.advance(ms(pause));
            assert_eq!(charge(&limiter, &limit, 1).await.unwrap().decided_by(), DecidedBy::Redis);
            assert_eq!(remaining(&limiter, &limit).await, u64::from(size) - used);
        }
    }
}

#[tokio::test]
async fn a_lease_ends_with_its_term_and_with_its_window() {
    let (redis, clock) = (Redis::start(), clock());
    let fixed = quota(Algorithm::FixedWindow, 100_000, DAY);
    for (quota, start, lasts) in
        [(Quota::per_day(100_000), 0, 1000), (Quota::per_second(100_000), 0, 100), (fixed, DAY - 30, 30)]
    {
        let (limiter, limit) = (redis.limiter_at(&clock), leased(quota));
        clock.set(ms(START + start));
        warm_up(&limiter, &limit).await;
        clock.advance(ms(lasts));
        assert_eq!(charge(&limiter, &limit, 1).await.unwrap().decided_by(), DecidedBy::Redis, "{quota:?}");
    }
}

#[tokio::test]
async fn leases_are_all_or_none_with_other_limits() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), leased(Quota::per_day(100_000)));
    let (small, mut admitted) = (Limit::new("small", Quota::per_day(3)), warm_up(&limiter, &limit).await);
    for _ in 0..50 {
        admitted += u64::from(
            limiter.check_all([Charge::new(&limit, &key()), Charge::new(&small, &key())]).await.is_ok(),
        );
    }
    limiter.reserve(&limit, &key(), 2).await.unwrap().settle(1);
    limiter.reserve(&limit, &key(), 1).await.unwrap().settle(500);
    assert_eq!(remaining(&limiter, &small).await, 0);
    until("only what was used is charged", async || {
        100_000 - remaining(&limiter, &limit).await == admitted + 501
    })
    .await;
}

#[tokio::test]
async fn in_an_outage_the_policy_follows_the_lease() {
    let (mut redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let limit = leased(Quota::per_day(100_000)).on_failure(FailurePolicy::Closed);
    let admitted = warm_up(&limiter, &limit).await;
    let held = 100_000 - remaining(&limiter, &limit).await - admitted;
    redis.process.kill();
    let mut spent = 0;
    let denied = loop {
        match charge(&limiter, &limit, 1).await {
            Ok(_) => spent += 1,
            Err(denied) => break denied,
        }
        assert!(spent <= held, "admitted on credit");
    };
    assert!(denied.store_error().is_some());
    assert!(held > 0 && spent == held, "{spent} of {held} were spent");
}

#[tokio::test]
async fn in_an_outage_open_and_local_take_over_from_the_lease() {
    for (policy, by) in
        [(FailurePolicy::Open, DecidedBy::FailurePolicy), (FailurePolicy::Local, DecidedBy::Local)]
    {
        let (mut redis, clock) = (Redis::start(), clock());
        let (limiter, limit) = (redis.limiter_at(&clock), leased(Quota::per_day(100_000)).on_failure(policy));
        warm_up(&limiter, &limit).await;
        redis.process.kill();
        clock.advance(ms(1000));
        assert_eq!(charge(&limiter, &limit, 1).await.unwrap().decided_by(), by);
    }
}

#[tokio::test]
async fn a_reset_drops_the_lease_and_a_leaky_plan_gets_none() {
    let (redis, limit) = (Redis::start(), leased(Quota::per_day(100_000)));
    let limiter = redis.limiter_at(&clock());
    warm_up(&limiter, &limit).await;
    limiter.reset(&limit, &key()).await.unwrap();
    assert_eq!(charge(&limiter, &limit, 1).await.unwrap().decided_by(), DecidedBy::Redis);

    let leaky = limit.with_quota(quota(Algorithm::LeakyBucket, 100_000, DAY));
    for _ in 0..100 {
        assert_eq!(charge(&limiter, &leaky, 1).await.unwrap().decided_by(), DecidedBy::Redis);
    }
}

#[tokio::test]
async fn a_lease_that_was_on_its_way_during_a_reset_is_not_spent() {
    let (redis, limit) = (Redis::start(), leased(Quota::per_day(100_000)));
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = patient().clock(clock()).redis(relay.url()).unwrap();
    let witness = redis.limiter_at(&clock());
    charge(&limiter, &limit, 1).await.unwrap();

    // The burst orders a lease. Its reply is still in the relay when the reset is made.
    relay.set(Fault::Delay(ms(300), ms(0)));
    assert_eq!(burst(&limiter, &limit, &key(), 20).await, 20);
    until("the lease is paid for", async || remaining(&witness, &limit).await < 100_000 - 21).await;
    limiter.reset(&limit, &key()).await.unwrap();

    let allowed = charge(&limiter, &limit, 1).await.unwrap();
    assert_eq!((allowed.decided_by(), allowed.remaining()), (DecidedBy::Redis, Some(99_999)));
}

#[test]
fn combinations_that_make_no_sense_are_refused() {
    let (limit, hour) = (Limit::new("a", Quota::per_day(9)), Duration::from_secs(3600));
    says(limit.with_quota(quota(Algorithm::LeakyBucket, 9, DAY)).leased(), &["leaky-bucket", "because"]);
    says(limit.clone().block_for(hour).unwrap().leased(), &["block_for", "because"]);
    says(limit.clone().leased().unwrap().block_for(hour), &["block_for", "because"]);
    says(limit.per_instance().leased(), &["per-instance", "because"]);
}
