use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use tower_weir::{Charge, FailurePolicy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Fault, Redis, Relay, ms, patient, until};

use super::{Seen, charge, clock, key, remaining};

fn slots(count: u32) -> Limit {
    Limit::new("streams", Quota::concurrent(count)).on_failure(FailurePolicy::Closed)
}

/// Memory is one instance, and must give what three on Redis give together.
#[tokio::test]
async fn lua_and_rust_agree_on_slots() {
    let (redis, clock) = (Redis::start(), clock());
    let instances = [(); 3].map(|()| redis.limiter_at(&clock));
    for seed in 0..40 {
        let (rng, memory, key) =
            (&mut Rng::with_seed(seed), patient().clock(clock.clone()).in_memory(), Key::id(seed));
        let (mut limit, rate) = (slots(rng.u32(..7)), Limit::new("rate", Quota::per_month(rng.u32(20..90))));
        let (used, mut held) = (rng.usize(1..=3), Vec::new());
        for turn in 0..120 {
            match rng.u8(..20) {
                0 => limit = slots(rng.u32(..7)),
                1..=7 if !held.is_empty() => {
                    held.swap_remove(rng.usize(..held.len()));
                    join_all(instances.iter().map(Limiter::flush)).await;
                }
                _ => {
                    let mut charges = vec![Charge::new(&limit, &key).cost(rng.u64(..3))];
                    if rng.bool() {
                        // While the rate has room, no remembered denial can answer for Redis.
                        let has_room = memory.peek(&rate, &key).await.unwrap().remaining() > 0;
                        charges.extend(has_room.then(|| Charge::new(&rate, &key)));
                    }
                    let (rust, lua) = (
                        memory.check_all(charges.clone()).await,
                        instances[rng.usize(..used)].check_all(charges).await,
                    );
                    assert_eq!(Seen::of(&rust), Seen::of(&lua), "seed {seed}, turn {turn}");
                    held.extend(rust.ok().zip(lua.ok()));
                }
            }
        }
    }
}

async fn never_over_and_none_lost(config: RedisConfig) {
    let limiters = [(); 4].map(|()| patient().redis(config.clone()).unwrap());
    let in_flight = Arc::new(AtomicU64::new(0));
    let work = |n: usize| {
        let (limiter, in_flight) = (limiters[n % 4].clone(), in_flight.clone());
        tokio::spawn(async move {
            let (limit, key, mut done) = (slots(3), key(), 0);
            // Each caller must get its turns, although every instance always has acquires under way.
            while done < 10 {
                if fastrand::u8(..5) == 0 {
                    drop(limiter.acquire(&limit, &key).now_or_never());
                }
                let Ok(_permit) = limiter.acquire(&limit, &key).await else { continue };
                assert!(in_flight.fetch_add(1, SeqCst) < 3);
                tokio::time::sleep(ms(1)).await;
                in_flight.fetch_sub(1, SeqCst);
                done += 1;
            }
        })
    };
    let all = tokio::time::timeout(weir_tests::PATIENCE, join_all((0..24).map(work))).await.unwrap();
    all.into_iter().for_each(Result::unwrap);
    join_all(limiters.iter().map(Limiter::flush)).await;
    assert_eq!(remaining(&limiters[0], &slots(3)).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_instances_never_hold_too_many_slots_and_lose_none() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    never_over_and_none_lost(redis.url().into()).await;
    never_over_and_none_lost(cluster.config()).await;
}

#[tokio::test]
async fn a_request_that_one_of_three_limits_refuses_costs_nothing_in_the_others() {
    let (redis, cluster, clock) = (Redis::start(), Cluster::start(false), clock());
    let on_cluster = patient().clock(clock.clone()).redis(cluster.config()).unwrap();
    for limiter in redis.both_stores(&clock).into_iter().chain([on_cluster]) {
        for (tight, apart) in (0..3).flat_map(|tight| [(tight, false), (tight, true)]) {
            let size = |n| if n == tight { 1 } else { 5 };
            let quotas = [Quota::per_minute(size(0)), Quota::concurrent(size(1)), Quota::per_month(size(2))];
            let counters = [0, 1, 2].map(|n| {
                (Limit::new(format!("{n}{tight}{apart}"), quotas[n]), Key::id(n * usize::from(apart)))
            });
            let charges = || counters.iter().map(|(limit, key)| Charge::new(limit, key));
            let _first = limiter.check_all(charges()).await.unwrap();
            limiter.check_all(charges()).await.unwrap_err();
            limiter.flush().await;
            for (limit, key) in &counters {
                assert_eq!(limiter.peek(limit, key).await.unwrap().used(), 1, "{limit:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_slot_outlasts_settling_and_a_reset_until_its_last_holder_is_dropped() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let allowed = charge(&limiter, &slots(2), 2).await.unwrap();
        allowed.reservation("streams").settle(0);
        limiter.reset(&slots(2), &key()).await.unwrap();
        let permit = allowed.permit();
        drop(allowed);
        assert_eq!(charge(&limiter, &slots(2), 1).await.unwrap_err().retry_after(), Some(ms(1000)));
        drop(permit);
        charge(&limiter, &slots(2), 2).await.unwrap();
    }
}

#[tokio::test]
async fn slots_whose_reply_was_lost_are_freed_without_waiting_for_their_timeout() {
    let redis = Redis::start();
    let (relay, limit) =
        (Relay::start(redis.port, Fault::None), slots(2).slot_timeout(ms(3_600_000)).unwrap());
    let (limiter, other) = (patient().redis(relay.url()).unwrap(), redis.limiter());
    let _kept = limiter.acquire(&limit, &key()).await.unwrap();
    relay.set(Fault::Cut);
    assert!(limiter.acquire(&limit, &key()).await.unwrap_err().store_error().is_some());
    relay.set(Fault::None);
    until("the slot is free", async || remaining(&other, &limit).await == 1).await;
}

#[tokio::test]
async fn a_restarted_redis_learns_of_held_slots_at_the_next_renewal() {
    let (mut redis, limit) = (Redis::start(), slots(2).slot_timeout(ms(1000)).unwrap());
    let limiter = redis.limiter();
    let _kept = limiter.acquire(&limit, &key()).await.unwrap();
    redis.restart();
    let other = redis.limiter();
    until("the slot counts again", async || remaining(&other, &limit).await == 1).await;
}

#[tokio::test]
async fn slots_that_are_not_renewed_expire_after_fifteen_seconds() {
    let (redis, later) = (Redis::start(), clock());
    let (dead, other) = (redis.limiter_at(&clock()), redis.limiter_at(&later));
    let _never_renewed = dead.acquire(&slots(1), &key()).await.unwrap();
    for (wait, free) in [(14_999, 0), (1, 1)] {
        later.advance(ms(wait));
        assert_eq!(remaining(&other, &slots(1)).await, free);
    }
}
