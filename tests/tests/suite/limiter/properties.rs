//! Seeded, so a failure names the seed that repeats it.

use fastrand::Rng;
use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, Key, Limit, ManualClock, Quota, Reservation};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{DAY, START, Seen, clock, key};

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn any_quota(rng: &mut Rng, algorithm: Algorithm, period: u64, scale: u64) -> Quota {
    let most = if algorithm == Algorithm::SlidingLog { scale.min(10_000) } else { scale };
    let rate = Quota::new(rng.u64(1..=most), ms(period)).unwrap();
    let burst = rng.u64(1..=most.min(rate.limit() * 3));
    match algorithm {
        Algorithm::TokenBucket => rate.token_bucket(burst),
        Algorithm::LeakyBucket => rate.leaky_bucket(burst),
        _ => rate.with_algorithm(algorithm),
    }
    .unwrap()
}

fn any_cost(rng: &mut Rng, quota: Quota) -> u64 {
    let most = pick(rng, &[1, 1, 3, quota.burst() / 10 + 1, quota.burst() + 1]);
    rng.u64(u64::from(most == 1)..=most)
}

fn step(rng: &mut Rng, clock: &ManualClock, period: u64) {
    let most = pick(rng, &[0, 1, 120, period / 64, period / 64, period / 8, period * 5 / 4]);
    clock.advance(ms(rng.u64(..=most)));
}

#[tokio::test]
async fn lua_and_rust_agree() {
    let (redis, clock) = (Redis::start(), clock());
    for seed in 0..330 {
        let (rng, stores) = (&mut Rng::with_seed(seed), redis.both_stores(&clock));
        let (key, period) = (Key::id(seed), pick(rng, &[1, 7, 1000, 60_001, DAY, 366 * DAY]));
        let scale = pick(rng, &[3, 20, 130, 10_000, 1_000_000_000_000]);
        let mut limits = [ALGORITHMS[seed as usize % 6], pick(rng, &ALGORITHMS)].map(|algorithm| {
            let mut limit = Limit::new(rng.u64(..).to_string(), any_quota(rng, algorithm, period, scale));
            if seed >= 240 {
                limit = limit.max_debt(pick(rng, &[0, 0, 1, scale / 3, u64::MAX]));
            }
            if rng.u8(..3) == 0 { limit.block_for(ms(rng.u64(1..=period))).unwrap() } else { limit }
        });
        let mut open: Vec<(u64, [Reservation; 2])> = Vec::new();
        clock.set(ms(START + rng.u64(..period)));

        for turn in 0..200 {
            let (which, context) = (rng.usize(..4) / 3, format!("seed {seed}, turn {turn}, {limits:?}"));
            match rng.u8(..40) {
                0..=9 => step(rng, &clock, period),
                10 => clock.set(clock.now() - ms(rng.u64(..=period))),
                11 | 12 => {
                    let algorithm = limits[which].quota().algorithm();
                    limits[which] = limits[which].with_quota(any_quota(rng, algorithm, period, scale));
                }
                13..=19 if !open.is_empty() => {
                    let (estimate, pair) = open.swap_remove(rng.usize(..open.len()));
                    let actual = match rng.u8(..40) {
                        0 => u64::MAX,
                        1..=15 => 0,
                        _ => rng.u64(..=estimate * 2 + 1),
                    };
                    pair.iter().for_each(|reservation| reservation.settle(actual));
                }
                20 if rng.bool() => {
                    for store in &stores {
                        store.reset(&limits[which], &key).await.unwrap();
                    }
                }
                24 | 25 => {
                    let charge = || [Charge::new(&limits[which], &key).cost(turn % 4 * (scale / 8 + 1))];
                    let mut seen = Vec::new();
                    for store in &stores {
                        let usage = if turn % 3 == 0 {
                            store.record(charge()).await
                        } else {
                            store.refund(charge()).await
                        };
                        seen.push(
                            usage
                                .map(|usage| (Seen::new(true, ms(0), usage.iter()), usage[0].used()))
                                .unwrap(),
                        );
                    }
                    assert_eq!(seen[0], seen[1], "{context}");
                }
                21..=23 => {
                    let peeks = join_all(stores.iter().map(|store| store.peek(&limits[which], &key))).await;
                    let [rust, lua] = [0, 1].map(|n| Seen::new(false, ms(0), peeks[n].iter()));
                    assert_eq!(rust, lua, "{context}");
                }
                _ => {
                    let cost = any_cost(rng, limits[0].quota());
                    let charges = || limits[..=which].iter().map(|limit| Charge::new(limit, &key).cost(cost));
                    let (rust, lua) =
                        (stores[0].reserve_all(charges()).await, stores[1].reserve_all(charges()).await);
                    let seen = |result: &Result<Reservation, _>| {
                        Seen::of(&result.clone().map(|r| r.allowed().clone()))
                    };
                    assert_eq!(seen(&rust), seen(&lua), "{context}, cost {cost}");
                    open.extend(rust.ok().zip(lua.ok()).map(|pair| (cost, pair.into())));
                }
            }
        }
    }
}

/// An unlimited charge beside a request's own takes it past the ways for one charge. In Redis, a cap on
/// debt that is never reached takes it past the script's shortcut.
#[tokio::test]
async fn the_short_ways_agree_with_the_general_one() {
    let (redis, clock) = (Redis::start(), clock());
    let beside = Charge::new(&Limit::new("beside", Quota::unlimited()), &key());
    for seed in 0..96 {
        let rng = &mut Rng::with_seed(seed);
        let limiter = &redis.both_stores(&clock)[seed as usize / 6 % 2];
        let (period, scale) = (pick(rng, &[7, 1000, DAY]), pick(rng, &[3, 130, 1_000_000]));
        let mut short = Limit::new("api", any_quota(rng, ALGORITHMS[seed as usize % 6], period, scale));
        if rng.u8(..4) == 0 {
            short = short.block_for(ms(rng.u64(1..=period))).unwrap();
        }
        let general = short.clone().max_debt(u64::MAX);
        let keys = ["short", "general"].map(|way| Key::id(format!("{way}{seed}")));
        for turn in 0..150 {
            step(rng, &clock, period / 4);
            let cost = any_cost(rng, short.quota());
            let one = limiter.check_all([Charge::new(&short, &keys[0]).cost(cost)]).await;
            let other = limiter.check_all([Charge::new(&general, &keys[1]).cost(cost), beside.clone()]).await;
            assert_eq!(Seen::of(&one), Seen::of(&other), "seed {seed}, turn {turn}, {short:?}, cost {cost}");
        }
    }
}

/// Requests that differ only in their keys have a loop of their own in the script, which stops at the first that is denied.
#[tokio::test]
async fn a_batch_of_equal_requests_agrees_with_memory() {
    let (redis, clock) = (Redis::start(), clock());
    for seed in 0..40 {
        let (rng, stores) = (&mut Rng::with_seed(seed), redis.both_stores(&clock));
        let (period, scale) = (pick(rng, &[7, 1000, DAY]), pick(rng, &[3, 130, 1_000_000]));
        let limit = Limit::new("api", any_quota(rng, Algorithm::SlidingWindow, period, scale));
        let mut keys = Vec::from_iter((0..12).map(|key| Key::id(format!("{seed}-{key}"))));
        for turn in 0..100 {
            step(rng, &clock, period);
            rng.shuffle(&mut keys);
            let (cost, count) = (any_cost(rng, limit.quota()), rng.usize(2..=keys.len()));
            let mut seen = Vec::new();
            for limiter in &stores {
                let check = |key| limiter.check_all([Charge::new(&limit, key).cost(cost)]);
                seen.push(Vec::from_iter(
                    join_all(keys[..count].iter().map(check)).await.iter().map(Seen::of),
                ));
            }
            assert_eq!(seen[0], seen[1], "seed {seed}, turn {turn}, {limit:?}, cost {cost}");
        }
    }
}

/// The script has a shortcut for slots of which no other instance has a share, even an empty one.
#[tokio::test]
async fn the_short_way_for_slots_agrees_with_the_general_one() {
    let (redis, clock) = (Redis::start(), clock());
    let (limiter, other) = (redis.limiter_at(&clock), redis.limiter_at(&clock));
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let limit = Limit::new("streams", Quota::concurrent(rng.u32(1..8)));
        let keys = ["short", "general"].map(|way| Key::id(format!("{way}{seed}")));
        drop(other.acquire(&limit, &keys[1]).await.unwrap());
        other.flush().await;
        let mut held = Vec::new();
        for turn in 0..150 {
            if rng.bool() && !held.is_empty() {
                drop(held.swap_remove(rng.usize(..held.len())));
            }
            let cost = rng.u64(..4);
            let one = limiter.check_all([Charge::new(&limit, &keys[0]).cost(cost)]).await;
            let another = limiter.check_all([Charge::new(&limit, &keys[1]).cost(cost)]).await;
            assert_eq!(Seen::of(&one), Seen::of(&another), "seed {seed}, turn {turn}");
            held.extend(one.ok().zip(another.ok()));
        }
    }
}

/// The most units that the algorithm may admit in any one period.
pub fn bound(quota: Quota) -> u64 {
    match quota.algorithm() {
        Algorithm::SlidingWindow | Algorithm::SlidingLog => quota.limit(),
        Algorithm::SlidingCounter => 2 * quota.limit() - 1,
        Algorithm::FixedWindow => 2 * quota.limit(),
        _ => quota.burst() + quota.limit(),
    }
}

/// The most units in any `span` of `admissions`, which are times and units.
pub fn busiest(admissions: &[(u64, u64)], span: u64) -> u64 {
    let mut sorted = admissions.to_vec();
    sorted.sort_unstable();
    let (mut first, mut sum, mut most) = (0, 0, 0);
    for &(at, units) in &sorted {
        sum += units;
        while sorted[first].0 + span <= at {
            (sum, first) = (sum - sorted[first].1, first + 1);
        }
        most = most.max(sum);
    }
    most
}

#[tokio::test]
async fn refunds_never_let_a_period_admit_more_than_its_bound() {
    let (redis, clock) = (Redis::start(), clock());
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let limiter = &redis.both_stores(&clock)[seed as usize / 6 % 2];
        let quota = any_quota(rng, ALGORITHMS[seed as usize % 6], 1000, 150);
        let limit = Limit::new(seed.to_string(), quota);
        let (mut kept, mut open) = (Vec::new(), Vec::new());
        for _ in 0..400 {
            clock.advance(ms(rng.u64(..20)));
            let cost = rng.u64(1..=quota.burst().div_ceil(4));
            if let Ok(reservation) = limiter.reserve(&limit, &key(), cost).await {
                open.push((kept.len(), reservation));
                kept.push((clock.now().as_millis() as u64, cost));
            }
            if !open.is_empty() && rng.u8(..10) == 0 {
                let (place, reservation) = open.swap_remove(rng.usize(..open.len()));
                kept[place].1 = rng.u64(..kept[place].1);
                reservation.settle(kept[place].1);
            }
        }
        let most = busiest(&kept, 1000);
        assert!((1..=bound(quota)).contains(&most), "seed {seed}: {most} under {quota:?}");
    }
}

/// On one thread, requests join the queue in the order they are made, so that is the order to try.
#[tokio::test]
async fn a_batch_gives_the_results_of_its_requests_one_by_one() {
    let (redis, clock) = (Redis::start(), clock());
    let (mut requests, mut calls) = (0, 0);
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let one_by_one = patient().clock(clock.clone()).in_memory();
        let limits = [ALGORITHMS[seed as usize % 6], pick(rng, &ALGORITHMS)].map(|algorithm| {
            let limit = Limit::new(rng.u64(..).to_string(), any_quota(rng, algorithm, 1000, 120));
            if rng.u8(..4) == 0 { limit.block_for(ms(300)).unwrap() } else { limit }
        });
        for _ in 0..4 {
            let mut batch: Vec<Vec<Charge>> = Vec::new();
            for _ in 0..8 {
                let (key, cost) = (Key::id(rng.u8(..2)), rng.u64(..4));
                let charges =
                    limits[..=rng.usize(..2)].iter().map(|limit| Charge::new(limit, &key).cost(cost));
                batch.extend(std::iter::repeat_n(charges.collect(), rng.usize(1..12)));
            }
            let (batched, before) = (redis.limiter_at(&clock), redis.calls("evalsha"));
            let results = join_all(batch.iter().map(|charges| batched.check_all(charges.clone()))).await;
            (requests, calls) = (requests + batch.len() as u64, calls + redis.calls("evalsha") - before);
            for (charges, result) in batch.into_iter().zip(results) {
                assert_eq!(Seen::of(&result), Seen::of(&one_by_one.check_all(charges).await), "seed {seed}");
            }
            clock.advance(ms(rng.u64(..700)));
        }
    }
    assert!(calls * 20 < requests, "{requests} requests took {calls} calls");
}

#[tokio::test]
async fn long_logs_agree_through_expiry_and_deep_refunds() {
    let (redis, clock) = (Redis::start(), clock());
    let limit = Limit::new("long", quota(Algorithm::SlidingLog, 10_000, 20_000));
    let mut seen = Vec::new();
    for limiter in redis.both_stores(&clock) {
        let mut reservations = Vec::new();
        for n in 0..10_000 {
            clock.set(ms(START + n));
            reservations.push(limiter.reserve(&limit, &key(), 1).await.unwrap());
        }
        [0, 1, 5000, 9999].iter().for_each(|&n| reservations[n].refund());
        let mut results = Vec::new();
        for (at, cost) in [(10_000, 5), (10_000, 7000), (24_321, 4000), (24_321, 9000), (29_990, 1)] {
            clock.set(ms(START + at));
            results.push(Seen::of(&super::charge(&limiter, &limit, cost).await));
        }
        assert_eq!(results[0].limits[0].1, Some(ms(10_002)));
        seen.push(results);
    }
    assert_eq!(seen[0], seen[1]);
}
