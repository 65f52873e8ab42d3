use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use tower_weir::{Charge, FailurePolicy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Fault, Redis, Relay, Released, Terms, ms, patient, until};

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
async fn a_statement_that_a_later_one_has_overtaken_is_ignored() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = redis.limiter_at(&clock);
    let permit = limiter.acquire(&slots(1), &key()).await.unwrap();
    // The sequence number starts at byte 18. Raising it makes the release older than what Redis has stored.
    redis.get::<u64>("SETRANGE rl:v1:{id:alice}:streams:cc 21 z");
    drop(permit);
    limiter.flush().await;
    assert_eq!(remaining(&redis.limiter_at(&clock), &slots(1)).await, 0);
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

#[tokio::test]
async fn a_client_is_not_refused_for_its_own_last_request_on_another_instance() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let (far, near) = (patient().redis(relay.url()).unwrap(), redis.limiter());
    // A refusal that is taken back must not have started the block.
    let limit = slots(1).block_for(ms(3_600_000)).unwrap();
    for _ in 0..10 {
        let permit = far.acquire(&limit, &key()).await.unwrap();
        relay.set(Fault::Freeze);
        drop(permit);
        // The release reaches Redis only after the next request has been refused there.
        let (calls, id) = (redis.decision_calls(), key());
        let mut next = std::pin::pin!(near.acquire(&limit, &id));
        while redis.decision_calls() == calls {
            assert!(futures_util::poll!(&mut next).is_pending());
            tokio::task::yield_now().await;
        }
        relay.set(Fault::None);
        far.flush().await;
        drop(next.await.unwrap());
        near.flush().await;
    }
    let _held = far.acquire(&limit, &key()).await.unwrap();
    assert!(
        near.acquire(&limit, &key()).await.unwrap_err().violated().all(|usage| usage.blocked_for().is_some())
    );
}

#[tokio::test]
async fn a_flood_that_is_over_its_slots_costs_one_call_for_each_request() {
    let (redis, clock) = (Redis::start(), clock());
    let [holder, other] = [(); 2].map(|()| redis.limiter_at(&clock));
    let _held = holder.acquire(&slots(1), &key()).await.unwrap();
    other.acquire(&slots(1), &key()).await.unwrap_err();
    let calls = redis.decision_calls();
    for limiter in [&holder, &other].repeat(10) {
        limiter.acquire(&slots(1), &key()).await.unwrap_err();
    }
    assert_eq!(redis.decision_calls() - calls, 20);
}

#[tokio::test]
async fn busy_instances_take_turns_at_one_slot() {
    let (redis, turns) = (Redis::start(), parking_lot::Mutex::new(Vec::new()));
    let limiters = [(); 3].map(|()| redis.limiter());
    let work = async |n: usize| {
        while turns.lock().len() < 60 {
            let _slot = limiters[n % 3].until_ready(&slots(1), &key()).await.unwrap();
            turns.lock().push(n % 3);
            tokio::time::sleep(ms(20)).await;
        }
    };
    join_all((0..9).map(work)).await;
    let turns = turns.into_inner();
    assert!((0..3).all(|n| turns[..60].iter().filter(|its| **its == n).count() >= 15), "{turns:?}");
}

#[tokio::test]
async fn a_reservation_holds_none_of_its_requests_slots() {
    let (redis, clock, tokens) = (Redis::start(), clock(), Limit::new("tokens", Quota::per_month(100)));
    for limiter in redis.both_stores(&clock) {
        let charges = [Charge::new(&slots(1), &key()), Charge::new(&tokens, &key()).cost(50)];
        let reservation = limiter.check_all(charges).await.unwrap().reservation("tokens");
        let _next = limiter.acquire(&slots(1), &key()).await.unwrap();
        assert_eq!(reservation.settle_and_wait(20).await.unwrap()[0].used(), 20);
    }
}

#[tokio::test]
async fn an_instance_of_version_1_shares_slots_with_new_ones() {
    let (redis, clock) = (Redis::start(), clock());
    let (new, limit) = (redis.limiter_at(&clock), slots(3));
    let old = |operation: Released, sequence, released, held| {
        let statement = Terms::Slots([7, sequence, released, held, held]);
        operation.run(&redis, "rl:v1:{id:alice}:streams:cc", 3, statement, 1, super::START)
    };
    assert_eq!(old(Released::Charge, 1, 0, 0), Ok(1));
    let two = charge(&new, &limit, 2).await.unwrap();
    assert!(charge(&new, &limit, 1).await.is_err());

    // The old script keeps a waiter's claim, and counts it as nothing.
    let waiter = redis.limiter_at(&clock);
    let mut waiting = std::pin::pin!(waiter.until_all_ready([Charge::new(&limit, &key()).cost(3)]));
    let length = || redis.get::<u64>("STRLEN rl:v1:{id:alice}:streams:cc");
    until("the claim is stored", async || futures_util::poll!(&mut waiting).is_pending() && length() == 132)
        .await;
    assert_eq!(old(Released::Charge, 2, 0, 1), Err(3));
    assert_eq!(old(Released::Restate, 3, 1, 0), Err(2));
    assert!(charge(&new, &limit, 1).await.is_err(), "the free slot is the waiter's");
    drop(two);
    assert_eq!(waiting.await.unwrap().remaining(), Some(0));
    waiter.flush().await;
    assert_eq!(old(Released::Charge, 4, 1, 0), Ok(1));
}

#[tokio::test]
async fn a_dead_instances_slots_are_freed_after_the_clock_of_redis_steps_back() {
    let redis = Redis::start();
    let limit = Limit::new("streams", Quota::concurrent(1)).slot_timeout(ms(200)).unwrap();
    let ahead = redis.get::<(u64, u64)>("TIME").0 * 1000 + 3_600_000;
    // Its clock stands still, so it never renews.
    let _held =
        redis.limiter_at(&tower_weir::ManualClock::new(ms(ahead))).acquire(&limit, &key()).await.unwrap();
    let limiter = redis.limiter();
    assert!(limiter.acquire(&limit, &key()).await.is_err());
    until("the slot is free", async || limiter.acquire(&limit, &key()).await.is_ok()).await;
}

#[tokio::test]
async fn waiters_that_are_first_in_different_lines_do_not_hold_each_other_up() {
    let (redis, clock) = (Redis::start(), clock());
    let [holder, one, other] = [(); 3].map(|()| redis.limiter_at(&clock));
    let limits = ["a", "b"].map(|name| Limit::new(name, Quota::concurrent(1)));
    let wait = |limiter: Limiter| {
        let charges = limits.each_ref().map(|limit| Charge::new(limit, &key()));
        tokio::spawn(async move { drop(limiter.until_all_ready(charges).await.unwrap()) })
    };
    let has_entries = async |name: &str, entries: u64| {
        let command = format!("STRLEN rl:v1:{{id:alice}}:{name}:cc");
        until("the claim is stored", async || redis.get::<u64>(&command) >= 12 + 30 * entries).await;
    };
    let first = holder.acquire(&limits[0], &key()).await.unwrap();
    let early = wait(one);
    has_entries("a", 3).await;
    let second = holder.acquire(&limits[1], &key()).await.unwrap();
    let late = wait(other);
    has_entries("b", 5).await;
    // The clock stands still, so no claim ends by itself.
    drop((first, second));
    let both = tokio::time::timeout(weir_tests::PATIENCE, async { tokio::join!(early, late) }).await.unwrap();
    assert!(both.0.is_ok() && both.1.is_ok());
}
