//! Tenants that share one pool.

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use tower_weir::{
    Allowed, Charge, DecidedBy, Denied, Key, Limit, Limiter, ManualClock, Quota, StoreErrorKind, Usage,
};
use weir_tests::{Cluster, Fault, PATIENCE, Redis, Relay, ms, patient, until};

use super::{START, Seen, clock, says};
use crate::outages::knows_of_outage;

fn pool(rate: &str) -> Limit {
    Limit::new("pool", rate.parse().unwrap())
}

fn fair(limit: &Limit, tenant: u32, weight: u32, cost: u64) -> [Charge; 1] {
    [Charge::new(limit, &Key::global()).fair_to(&Key::id(tenant), weight).cost(cost)]
}

/// Takes until the tenant is refused.
async fn take_all(limiter: &Limiter, limit: &Limit, tenant: u32) -> (Vec<Allowed>, Usage) {
    let mut taken = Vec::new();
    loop {
        match limiter.check_all(fair(limit, tenant, 1, 1)).await {
            Ok(allowed) => taken.push(allowed),
            Err(denied) => return (taken, denied.violated().next().cloned().unwrap()),
        }
    }
}

/// Each tenant has a weight, and asks so many times a second. Gives what each got in the last five of ten seconds.
async fn compete(limiter: &Limiter, clock: &ManualClock, tenants: &[(u32, usize)]) -> Vec<usize> {
    let (limit, mut got) =
        (Limit::new(format!("{tenants:?}"), Quota::per_second(200)), vec![0; tenants.len()]);
    let mut rng = Rng::with_seed(0);
    for tick in 0..1000 {
        clock.advance(ms(10));
        let due = |tenant: usize| {
            vec![tenant; (tick + 1) * tenants[tenant].1 / 100 - tick * tenants[tenant].1 / 100]
        };
        let mut asking = Vec::from_iter((0..tenants.len()).flat_map(due));
        rng.shuffle(&mut asking);
        let ask = |&tenant: &usize| limiter.check_all(fair(&limit, tenant as u32, tenants[tenant].0, 1));
        for (tenant, result) in asking.iter().zip(join_all(asking.iter().map(ask)).await) {
            got[*tenant] += usize::from(tick >= 500 && result.is_ok());
        }
    }
    got
}

#[tokio::test]
async fn a_flood_gets_what_the_others_leave_and_floods_share_by_weight() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        // The bucket is a unit fuller or emptier at the end than at the start.
        assert!(matches!(compete(&limiter, &clock, &[(1, 1000)]).await[..], [999..=1001]));
        assert!(matches!(compete(&limiter, &clock, &[(1, 1000), (1, 40)]).await[..], [799..=801, 200]));
        let got = compete(&limiter, &clock, &[(1, 400), (2, 400), (3, 400)]).await;
        assert!(got.iter().zip([167, 333, 500]).all(|(got, share)| got.abs_diff(share) <= 40), "{got:?}");
    }
}

fn seen(result: &Result<Allowed, Denied>) -> (Seen, Vec<(u64, bool)>) {
    let more = |usage: &Usage| (usage.used(), usage.is_over_share());
    (
        Seen::of(result),
        result
            .as_ref()
            .map_or_else(|no| no.usages().map(more).collect(), |yes| yes.usages().map(more).collect()),
    )
}

#[tokio::test]
async fn lua_and_rust_agree_and_a_tenant_fits_after_its_wait() {
    let (redis, clock) = (Redis::start(), clock());
    let (mut waits, mut over_share) = (0, 0);
    for seed in 0..60 {
        let (rng, stores) = (&mut Rng::with_seed(seed), redis.both_stores(&clock));
        let (scale, is_slots) = ([8, 200, 1_000_000_000][seed as usize % 3], seed % 4 == 0);
        let rate = Quota::new(rng.u64(1..=scale), ms(rng.u64(2000..60_000)))
            .unwrap()
            .token_bucket(rng.u64(1..=scale))
            .unwrap();
        let limit =
            Limit::new(seed.to_string(), if is_slots { Quota::concurrent(rng.u32(1..40)) } else { rate });
        // A cap on debt takes a charge past the script's shortcut.
        let limit =
            if seed % 5 == 0 { limit.max_debt(3) } else { limit.slot_timeout(ms(3_600_000)).unwrap() };
        let (beside, mut open) = (Limit::new(format!("beside{seed}"), Quota::per_day(150)), Vec::new());
        clock.set(ms(START));
        for turn in 0..200 {
            clock.advance(ms(100 + rng.u64(..50)));
            let (tenant, cost) = (rng.u32(..3), rng.u64(..=limit.quota().burst() / 6 + 1));
            let mut charges = fair(&limit, tenant, 1 + tenant * tenant, cost).to_vec();
            charges.extend((turn % 7 == 0).then(|| Charge::new(&beside, &Key::global())));
            let mut results = Vec::new();
            for store in &stores {
                results.push(join_all((0..1 + turn % 3).map(|_| store.check_all(charges.clone()))).await);
            }
            let context = format!("seed {seed}, turn {turn}, cost {cost}, {limit:?}");
            for (rust, lua) in results[0].iter().zip(&results[1]) {
                assert_eq!(seen(rust), seen(lua), "{context}");
                open.extend(rust.clone().ok().zip(lua.clone().ok()));
                over_share += lua
                    .as_ref()
                    .map_or_else(|no| no.usages().filter(|usage| usage.is_over_share()).count(), |_| 0);
            }
            let wait = results[1].pop().unwrap().err().and_then(|denied| denied.retry_after());
            if let Some(wait) = wait.filter(|_| !is_slots && charges.len() == 1 && turn % 4 == 0) {
                clock.advance(wait);
                waits += 1;
                for store in &stores {
                    assert!(store.check_all(charges.clone()).await.is_ok(), "{context}");
                }
            }
            drop(results);
            if rng.bool() && !open.is_empty() {
                let ((rust, lua), cost) = (open.swap_remove(rng.usize(..open.len())), rng.u64(..=2 * cost));
                [rust, lua].iter().for_each(|allowed| allowed.reservation(limit.name()).settle(cost));
            }
        }
    }
    assert!(waits > 100 && over_share > 100, "{waits} {over_share}");
}

#[tokio::test]
async fn a_denial_says_what_was_short_and_a_refund_returns_whole() {
    let (redis, clock, limit) = (Redis::start(), clock(), pool("100/100s token-bucket"));
    for limiter in redis.both_stores(&clock) {
        let first = limiter.check_all(fair(&limit, 0, 1, 0)).await.unwrap().remaining();
        let (taken, refused) = take_all(&limiter, &limit, 0).await;
        assert_eq!((first, taken.len(), refused.used(), refused.is_over_share()), (Some(51), 51, 51, true));
        // The flood's denial, which this instance remembers, is not the quiet tenant's.
        let quiet = limiter.reserve_all(fair(&limit, 1, 1, 49)).await.unwrap();
        let denied = limiter.check_all(fair(&limit, 2, 1, 1)).await.unwrap_err();
        assert!(denied.violated().all(|usage| !usage.is_over_share() && usage.tenant() == Some(&Key::id(2))));
        clock.advance(ms(20_000));
        assert_eq!(quiet.settle_and_wait(0).await.unwrap()[0].used(), 0);
        assert_eq!(limiter.peek(&limit, &Key::global()).await.unwrap().used(), 31);
    }
}

#[tokio::test]
async fn instances_share_a_tenants_slots_and_bucket_on_a_cluster() {
    let cluster = Cluster::start(false);
    let limiters = [(); 3].map(|()| patient().clock(clock()).redis(cluster.config()).unwrap());
    for (limit, alone) in [(pool("20 concurrent"), 14), (pool("100/h"), 51)] {
        let taken = join_all(limiters.iter().map(|limiter| take_all(limiter, &limit, 0))).await;
        assert_eq!(taken.iter().map(|(taken, _)| taken.len()).sum::<usize>(), alone);
        assert!(limiters[1].check_all(fair(&limit, 1, 1, 3)).await.is_ok());
    }
    join_all(limiters.iter().map(Limiter::flush)).await;
    assert_eq!(take_all(&limiters[2], &pool("20 concurrent"), 0).await.0.len(), 14);
}

#[tokio::test]
async fn the_local_policy_is_fair_too_and_redis_learns_whose_the_slots_are() {
    let (redis, clock) = (Redis::start(), clock());
    let relay = Relay::start(redis.port, Fault::Down);
    let (limiter, mut held) = (patient().clock(clock.clone()).redis(relay.url()).unwrap(), Vec::new());
    knows_of_outage(&limiter).await;
    for (limit, alone) in [(pool("20 concurrent"), 14), (pool("100/h"), 51)] {
        let (taken, refused) = take_all(&limiter, &limit, 0).await;
        assert_eq!(
            (taken.len(), refused.decided_by(), refused.is_over_share()),
            (alone, DecidedBy::Local, true)
        );
        assert!(limiter.check_all(fair(&limit, 1, 1, 3)).await.is_ok());
        held.push(taken);
    }
    relay.set(Fault::None);
    crate::outages::has_caught_up(&limiter).await;
    let (taken, refused) = take_all(&redis.limiter_at(&clock), &pool("20 concurrent"), 0).await;
    assert_eq!((taken.len(), refused.used()), (0, 14));
}

#[tokio::test]
async fn a_floods_waiters_stand_in_front_of_nobody_else() {
    let (redis, clock) = (Redis::start(), clock());
    for limit in [pool("5 concurrent"), pool("8/h")] {
        for limiter in redis.both_stores(&clock) {
            let _held = take_all(&limiter, &limit, 0).await;
            let mut flood =
                Box::pin(join_all((0..20).map(|_| limiter.until_all_ready(fair(&limit, 0, 1, 1)))));
            assert!(tokio::time::timeout(ms(50), &mut flood).await.is_err());
            let quiet = tokio::time::timeout(PATIENCE, limiter.until_all_ready(fair(&limit, 1, 1, 1))).await;
            assert!(quiet.unwrap().is_ok() && flood.now_or_never().is_none());
        }
    }
}

#[tokio::test]
async fn idle_tenants_expire_and_top_shows_the_others() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    limiter.check_all(fair(&pool("10/100ms"), 9, 1, 1)).await.unwrap();
    until("the tenant has gone", async || redis.keys().is_empty()).await;
    let limit = pool("1000/day token-bucket");
    for tenant in 0..30 {
        limiter.check_all(fair(&limit, tenant, 1, tenant.into())).await.unwrap();
    }
    let top = limiter.top([limit], |limit, _| limit.quota(), |_| {}).await.unwrap().remove(0);
    assert_eq!((top.keys, top.tenants, top.other_counters, top.shares.len()), (1, 29, 0, 20));
    assert_eq!(
        (top.usages[0].used(), top.shares[0].tenant(), top.shares[0].used()),
        (435, Some(&Key::id(29)), 29)
    );
}

#[tokio::test]
async fn a_charge_that_cannot_be_fair_is_refused_with_the_fix() {
    let (limiter, bucket) = (Limiter::in_memory(), pool("9/s"));
    for (charges, fix) in [
        (fair(&pool("9/s fixed-window"), 0, 1, 1).to_vec(), "token bucket"),
        (fair(&pool("9/month"), 0, 1, 1).to_vec(), "token bucket"),
        (fair(&bucket, 0, 0, 1).to_vec(), "1 to 100"),
        (fair(&bucket, 0, 101, 1).to_vec(), "1 to 100"),
        (fair(&bucket.clone().leased().unwrap(), 0, 1, 1).to_vec(), "leased"),
        ([fair(&bucket, 0, 1, 1), fair(&bucket, 1, 1, 1)].concat(), "two tenants"),
    ] {
        let error = limiter.check_all(charges).await.unwrap_err().store_error().cloned().unwrap();
        assert_eq!(error.kind(), StoreErrorKind::Invalid);
        says(Err::<(), _>(error), &[fix]);
    }
}

#[tokio::test]
async fn a_floods_waiter_does_not_take_another_tenants_place_in_line() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter_at(&clock()), pool("10 concurrent"));
    let mut held = take_all(&limiter, &limit, 0).await.0;
    let mut quiet = Box::pin(limiter.until_all_ready(fair(&limit, 1, 1, 6)));
    let is_claimed = || redis.get::<u64>("STRLEN rl:v1:{global}:pool:cc") > 42;
    until("the claim is stored", async || futures_util::poll!(&mut quiet).is_pending() && is_claimed()).await;
    held.truncate(4);
    assert!(tokio::time::timeout(ms(200), limiter.until_all_ready(fair(&limit, 0, 1, 1))).await.is_err());
    assert!(tokio::time::timeout(PATIENCE, quiet).await.unwrap().is_ok());
}

#[tokio::test]
async fn a_refund_reaches_a_tenant_that_has_outlasted_its_pool() {
    let redis = Redis::start();
    let limiter = redis.limiter_at(&clock());
    let reservation = limiter.reserve_all(fair(&pool("100/h"), 0, 1, 20)).await.unwrap();
    redis.run("DEL rl:v1:{global}:pool:tb3600000");
    assert_eq!(reservation.settle_and_wait(1).await.unwrap()[0].used(), 1);
}

#[tokio::test]
async fn three_slow_tenants_leave_a_slot_for_a_fourth() {
    let (redis, clock) = (Redis::start(), clock());
    let pool = Limit::new("pool", Quota::concurrent(10));
    for limiter in redis.both_stores(&clock) {
        let (mut held, mut counts) = (Vec::new(), Vec::new());
        for tenant in ["a", "b", "c", "d"] {
            let before = held.len();
            for _ in 0..10 {
                held.extend(
                    limiter
                        .check_all([Charge::new(&pool, &Key::global()).fair_to(&Key::id(tenant), 1)])
                        .await,
                );
            }
            counts.push(held.len() - before);
        }
        assert_eq!(counts, [7, 1, 1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_that_wait_for_slots_get_them_by_their_weights() {
    let (limiter, pool) = (Limiter::in_memory(), Limit::new("pool", Quota::concurrent(8)));
    let end = tokio::time::Instant::now() + ms(60_000);
    let worker = async |tenant: &str, weight: u32| {
        let mut served = 0;
        while tokio::time::Instant::now() < end {
            let charge = Charge::new(&pool, &Key::global()).fair_to(&Key::id(tenant), weight);
            let _slot = limiter.until_all_ready([charge]).await.unwrap();
            tokio::time::sleep(ms(fastrand::u64(50..150))).await;
            served += 1;
        }
        served
    };
    let flood = async |tenant, weight| {
        futures_util::future::join_all((0..20).map(|_| worker(tenant, weight))).await.iter().sum::<u32>()
    };
    let (heavy, light) = tokio::join!(flood("heavy", 3), flood("light", 1));
    assert!((2.5..3.5).contains(&(f64::from(heavy) / f64::from(light))), "{heavy} to {light}");
    assert!(heavy + light > 3400, "slots were idle: {heavy} and {light}");
}

#[tokio::test]
async fn floods_hold_slots_by_their_weights_and_leave_the_reserved_ones() {
    let (redis, limit) = (Redis::start(), pool("200 concurrent"));
    for limiter in redis.both_stores(&clock()) {
        let mut held = [Vec::new(), Vec::new(), Vec::new()];
        // At first each tenant takes all that it can. Later a request ends in each round, and they compete for its slot.
        for round in 0..600 {
            if round >= 100 {
                held[round % 3].pop();
            }
            for (tenant, slots) in (0..).zip(&mut held) {
                slots.extend(limiter.check_all(fair(&limit, tenant, tenant + 1, 1)).await);
            }
        }
        let counts = held.each_ref().map(Vec::len);
        assert!(
            counts.iter().zip([31, 61, 92]).all(|(count, share)| count.abs_diff(share) <= 6),
            "{counts:?}"
        );
        assert!(counts.iter().sum::<usize>() <= 186, "{counts:?}");
    }
}
