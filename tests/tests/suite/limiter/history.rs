//! Seeded, so a failure names the seed that repeats it.

use fastrand::Rng;
use tower_weir::{Charge, Key, Limit, Quota, Reservation, Usage};
use weir_tests::{Redis, ms};

use super::{DAY, START, Seen, between, clock, time};

fn any_window(rng: &mut Rng, now: u64) -> Quota {
    let start = now - rng.u64(..20 * DAY);
    let rates = [
        "1/month",
        "1/month in Asia/Kathmandu starts 17 at 06:30",
        "1/week starts friday",
        "1/quarter",
        "1/year",
    ];
    rates
        .get(rng.usize(..7))
        .map_or_else(|| between(1, start, start + 25 * DAY), |rate| rate.parse().unwrap())
}

fn step(rng: &mut Rng, most: u64) -> u64 {
    let scale = [1, 20_000, 200_000, DAY / 8, most][rng.usize(..5)];
    rng.u64(..=scale)
}

fn seen<'a>(usages: impl IntoIterator<Item = &'a Usage> + Clone) -> (Seen, Vec<[u64; 3]>) {
    let more = |usage: &Usage| [usage.used(), usage.credits_spent(), usage.overage()];
    (Seen::new(true, ms(0), usages.clone().into_iter()), usages.into_iter().map(more).collect())
}

#[tokio::test]
async fn lua_and_rust_agree_on_billing_periods() {
    let (redis, clock) = (Redis::start(), clock());
    for seed in 0..36 {
        let (rng, stores, key) = (&mut Rng::with_seed(seed), redis.both_stores(&clock), Key::id(seed));
        let (scale, mut now) = ([30, 3000, 1_000_000_000_000][seed as usize % 3], START);
        let any_plan = |rng: &mut Rng, now| {
            let mut quota = any_window(rng, now).with_limit(rng.u64(..=scale)).unwrap();
            if rng.bool() {
                quota = quota
                    .with_credits(rng.u64(..scale))
                    .unwrap()
                    .with_credits_spent(rng.u64(..scale) / 8)
                    .unwrap();
            }
            let limit =
                Limit::new("bill", quota.with_overage([0, scale / 4, u64::MAX][rng.usize(..3)]).unwrap());
            match rng.u8(..8) {
                0 => limit.block_for(ms(100_000)).unwrap(),
                1 => limit.max_debt(rng.u64(..3)),
                _ => limit,
            }
        };
        let (mut limit, mut open) = (any_plan(rng, now), Vec::<Vec<Reservation>>::new());
        for turn in 0..700 {
            // The pause outlasts any denial that is remembered.
            now += 100 + step(rng, DAY);
            clock.set(ms(now));
            let (choice, cost, then) = (rng.u8(..100), rng.u64(..=scale / 20), now - step(rng, 50 * DAY));
            let (charge, which) = (Charge::new(&limit, &key).cost(cost), rng.usize(..open.len().max(1)));
            let (mut results, mut reserved) = (Vec::new(), Vec::new());
            for (number, store) in stores.iter().enumerate() {
                let late = [if turn % 2 == 0 { charge.clone().made_at(time(then)) } else { charge.clone() }];
                let usages = match choice {
                    0 => store.reset(&limit, &key).await.map(|()| Vec::new()).unwrap(),
                    1 => store.unblock(&limit, &key).await.map(|()| Vec::new()).unwrap(),
                    2..=15 => store.record(late).await.unwrap(),
                    16..=20 => store.refund(late).await.unwrap(),
                    21..=35 if !open.is_empty() => open[which][number].settle_and_wait(cost).await.unwrap(),
                    36..=40 if !open.is_empty() => open[which][number].extend(cost).await.unwrap_or_default(),
                    _ => {
                        let mut usages = Vec::new();
                        for result in futures_util::future::join_all(
                            (0..1 + turn % 3).map(|_| store.reserve_all([charge.clone()])),
                        )
                        .await
                        {
                            match result {
                                Ok(reservation) => {
                                    usages.extend(reservation.allowed().usages().cloned());
                                    reserved.resize(number, reservation.clone());
                                    reserved.push(reservation);
                                }
                                Err(denied) => usages.extend(denied.usages().cloned()),
                            }
                        }
                        usages
                    }
                };
                let report = store.report(&limit, &key, time(then)..time(then + 3 * DAY)).await;
                let day = then - then % DAY;
                let days = store.report(&limit, &key, time(day)..time(day + 3 * DAY)).await;
                let spent = [report, days].map(|report| report.map_err(|error| error.to_string()));
                results.push((seen(&usages), seen([&store.peek(&limit, &key).await.unwrap()]), spent));
            }
            assert_eq!(
                results[0], results[1],
                "seed {seed}, turn {turn}, choice {choice}, cost {cost}, {limit:?}"
            );
            open.extend((!reserved.is_empty()).then_some(reserved));
            if rng.u8(..25) == 0 {
                limit = any_plan(rng, now);
            }
        }
    }
}

fn credits_key(key: &Key) -> String {
    format!("rl:v1:{{{key}}}:credits=bill")
}

/// A billing period's key, and its history of credits without the time of the last write, which nothing reads.
fn stored(redis: &Redis, key: &Key) -> (Option<Vec<u8>>, Vec<u8>) {
    let period = redis.get(&format!("GET rl:v1:{{{key}}}:bill:bill"));
    (period, redis.get(&format!("GETRANGE {} 7 -1", credits_key(key))))
}

/// A cap on debt that is never reached takes a charge past the script's shortcut.
#[tokio::test]
async fn the_shortcut_stores_the_same_bytes_as_the_general_code() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    for seed in 0..36 {
        let (rng, mut now) = (&mut Rng::with_seed(seed), START);
        let quota = any_window(rng, now).with_limit(rng.u64(100..5000)).unwrap();
        let short = Limit::new("bill", quota.with_credits(rng.u64(..2) * 300).unwrap());
        let limits = [short.clone(), short.max_debt(u64::MAX)];
        let keys = ["short", "general"].map(|way| Key::id(format!("{way}{seed}")));
        let mut open = Vec::new();
        for turn in 0..300 {
            // The pause outlasts any denial that is remembered.
            now += 100 + if rng.u8(..8) == 0 { step(rng, 5 * DAY) } else { rng.u64(..5000) };
            clock.set(ms(now));
            let cost = rng.u64(..40);
            // Without its history, a key looks as if an instance of state format 2 had spent its credits.
            if rng.u8(..50) == 0 {
                redis.get::<u8>(&format!("DEL {} {}", credits_key(&keys[0]), credits_key(&keys[1])));
            }
            let mut usages = Vec::new();
            if rng.bool() && !open.is_empty() {
                let reservations: Vec<Reservation> = open.swap_remove(rng.usize(..open.len()));
                for reservation in reservations {
                    usages.push(seen(&reservation.settle_and_wait(cost).await.unwrap()));
                }
            } else {
                let mut reservations = Vec::new();
                for (limit, key) in limits.iter().zip(&keys) {
                    let result = limiter.reserve(limit, key, cost).await;
                    usages.push(match &result {
                        Ok(reservation) => seen(reservation.allowed().usages()),
                        Err(denied) => seen(denied.usages()),
                    });
                    reservations.extend(result);
                }
                open.extend((!reservations.is_empty()).then_some(reservations));
            }
            assert_eq!(usages[0], usages[1], "seed {seed}, turn {turn}");
            assert_eq!(stored(&redis, &keys[0]), stored(&redis, &keys[1]), "seed {seed}, turn {turn}");
        }
        assert!(redis.get::<bool>(&format!("EXISTS rl:v1:{{{}}}:bill:bill", keys[0])));
    }
}

/// A whole refund leaves the last usage in the window before, although the key has already moved on to the new one.
#[tokio::test]
async fn usage_stays_in_its_own_window_when_the_next_one_starts_within_a_minute() {
    let (redis, clock) = (Redis::start(), clock());
    let edge = START - START % 60_000 + 90_000;
    let earlier = Limit::new("bill", between(100, edge - DAY, edge));
    let later = Limit::new("bill", between(100, edge, edge + DAY));
    let key = Key::id("acme");
    for limiter in redis.both_stores(&clock) {
        clock.set(ms(edge - 10_000));
        limiter.reserve(&earlier, &key, 10).await.unwrap();
        clock.set(ms(edge + 10_000));
        limiter.reserve(&later, &key, 7).await.unwrap().settle_and_wait(0).await.unwrap();

        limiter.refund([Charge::new(&later, &key).cost(4).made_at(time(edge - 10_000))]).await.unwrap();
        assert_eq!(limiter.peek(&later, &key).await.unwrap().used(), 0);
        limiter.reserve(&later, &key, 3).await.unwrap();

        let before = limiter.report(&later, &key, time(edge - DAY)..time(edge)).await.unwrap();
        let after = limiter.report(&later, &key, time(edge)..time(edge + DAY)).await.unwrap();
        assert_eq!([before.units(), after.units()], [6, 3]);
    }
}

#[tokio::test]
async fn a_history_agrees_with_a_plain_log_or_says_that_it_cannot_be_exact() {
    let (redis, clock) = (Redis::start(), clock());
    let mut inexact = 0;
    for seed in 0..16 {
        let (rng, key) = (&mut Rng::with_seed(seed), Key::id(seed));
        let limiter = &redis.both_stores(&clock)[seed as usize % 2];
        let any_plan =
            |rng: &mut Rng, now| Limit::new("bill", any_window(rng, now).with_overage(u64::MAX).unwrap());
        let (mut now, mut limit, mut since) = (START, any_plan(rng, START), START);
        let mut log: Vec<(u64, u64)> = Vec::new();
        for turn in 0..1200 {
            now += step(rng, 2 * DAY);
            clock.set(ms(now));
            if rng.u8(..150) == 0 {
                (limit, since) = (any_plan(rng, now), now + 1);
            }
            let (estimate, cost) = (rng.u64(1..100), rng.u64(..100));
            let usage = limiter
                .reserve(&limit, &key, estimate)
                .await
                .unwrap()
                .settle_and_wait(cost)
                .await
                .unwrap()
                .remove(0);
            log.push((now, cost));

            let truth = |start: u64, end: u64| {
                log.iter().filter(|(at, _)| (start..end).contains(at)).map(|(_, units)| units).sum::<u64>()
            };
            let spent = async |start, end| limiter.spent(&limit, &key, time(start)..time(end)).await.unwrap();
            let start_at = |at| {
                limit.quota().window_at(time(at)).unwrap().start.duration_since(time(0)).unwrap().as_millis()
                    as u64
            };
            let (start, context) = (start_at(now), format!("seed {seed}, turn {turn}, {limit:?}"));
            let before = start_at(start - 1);
            assert!(usage.used() <= truth(start, now + 1), "{context}");
            if start >= since {
                assert_eq!(usage.used(), truth(start, now + 1), "{context}");
            }
            if before >= since {
                assert_eq!(spent(before, start).await, truth(before, start), "{context}");
            }
            let day = now - now % DAY - rng.u64(..70) * DAY;
            assert_eq!(spent(day, day + DAY).await, truth(day, day + DAY), "{context}");
            let from = now - step(rng, 300 * DAY);
            let to = from + step(rng, 100 * DAY);
            match limiter.spent(&limit, &key, time(from)..time(to)).await {
                Ok(found) => assert_eq!(found, truth(from, to), "{context}"),
                Err(error) => inexact += u64::from(error.to_string().contains("one sum")),
            }
        }
    }
    assert!(inexact > 0, "no usage buckets were merged");
    let largest = redis.keys().iter().map(|name| redis.get::<u64>(&format!("STRLEN {name}"))).max();
    assert!(largest <= Some(61 + 129 * 15), "{largest:?}");
}
