//! Credits, overage and overrides, as they end up on an invoice.

use std::time::Duration;

use futures_util::future::join_all;
use tower_weir::{Charge, Key, Limit, Limiter, Quota, Rule, StoreErrorKind};
use weir_tests::{Fault, Redis, Relay, ms, until};

use super::{DAY, START, burst, charge, clock, key, spent, time, used};
use crate::outages::{has_caught_up, hasty, knows_of_outage};

fn plan(rate: &str) -> Limit {
    Limit::new("api", rate.parse().unwrap())
}

/// What is used, the credits that are left, and the overage.
async fn balance(limiter: &Limiter, limit: &Limit) -> [u64; 3] {
    let usage = limiter.peek(limit, &key()).await.unwrap();
    [usage.used(), usage.credits(), usage.overage()]
}

async fn set(limiter: &Limiter, limit: &Limit, rate: &str, time: Option<Duration>) -> Result<(), String> {
    limiter.set_override(limit, &key(), rate.parse().unwrap(), time).await.map_err(|error| error.to_string())
}

#[tokio::test]
async fn unlimited_lifts_the_cap_and_is_metered_without_spending_credits() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limit = plan("10/month credits 7 overage 20");
        charge(&limiter, &limit, 10).await.unwrap();
        set(&limiter, &limit, "unlimited", None).await.unwrap();
        limiter.reserve(&limit, &key(), 80).await.unwrap().settle_and_wait(50).await.unwrap();
        limiter.clear_override(&limit, &key()).await.unwrap();
        assert_eq!(spent(&limiter, &limit, START, START + DAY).await, 60);
        assert_eq!(balance(&limiter, &limit).await, [60, 7, 20]);
    }
}

#[tokio::test]
async fn an_override_of_another_kind_is_refused_and_one_that_exists_is_metered() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limit = plan("10/month overage 1000");
        for rate in ["5000/h", "3 concurrent"] {
            assert!(set(&limiter, &limit, rate, None).await.unwrap_err().contains("\"5000/month\""));
        }
        // An earlier release let this through, as does a caller that does not know the key's plan.
        set(&limiter, &plan("1/s"), "50/h", None).await.unwrap();
        assert_eq!(burst(&limiter, &limit, &key(), 60).await, 50);
        assert_eq!(spent(&limiter, &limit, START, START + DAY).await, 50);
    }
}

#[tokio::test]
async fn a_rules_own_quota_for_a_key_is_metered_too() {
    let limiter = Limiter::builder().clock(clock()).in_memory();
    let rule = Rule::from(plan("10/month")).quota_for(key(), Quota::unlimited());
    assert_eq!(burst(&limiter, rule.limit(), &key(), 30).await, 30);
    assert_eq!(spent(&limiter, &plan("10/month"), START, START + DAY).await, 30);
}

#[tokio::test]
async fn a_timed_override_lies_on_top_of_a_permanent_one_and_clear_removes_both() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limit = plan("2/month");
        set(&limiter, &limit, "2/month credits 10", None).await.unwrap();
        charge(&limiter, &limit, 4).await.unwrap();
        for _ in 0..2 {
            set(&limiter, &limit, "4/month", Some(ms(3000))).await.unwrap();
            let during = limiter.peek(&limit, &key()).await.unwrap();
            assert_eq!((during.limit().quota().limit(), during.credits()), (4, 8));
            assert_eq!(limiter.overrides().await.unwrap().len(), 2);
            clock.advance(ms(3000));
            let after = limiter.peek(&limit, &key()).await.unwrap();
            assert_eq!((after.limit().quota().limit(), after.credits()), (2, 8));
        }
        set(&limiter, &limit, "4/month", Some(ms(3000))).await.unwrap();
        assert!(limiter.clear_override(&limit, &key()).await.unwrap());
        assert_eq!(
            (limiter.overrides().await.unwrap().len(), balance(&limiter, &limit).await),
            (0, [2, 0, 0])
        );
    }
}

#[tokio::test]
async fn the_last_release_reads_such_a_pair_as_the_permanent_override() {
    let (redis, limit) = (Redis::start(), plan("2/month"));
    set(&redis.limiter(), &limit, "2/month credits 10", None).await.unwrap();
    set(&redis.limiter(), &limit, "4/month", Some(ms(3000))).await.unwrap();
    let mut connection = redis.connection().unwrap();
    let field = redis::cmd("HGET")
        .arg("rl:v1:{global}:overrides")
        .arg("id:alice api")
        .query::<String>(&mut connection);
    let field: serde_json::Value = field.unwrap().parse().unwrap();
    assert!(field["ends_ms"].is_null() && field["quota"] == "2/month credits 10", "{field}");
}

#[tokio::test]
async fn fewer_credits_than_are_spent_are_refused() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limit = plan("2/month");
        set(&limiter, &limit, "2/month credits 5", None).await.unwrap();
        charge(&limiter, &limit, 7).await.unwrap();
        let error = set(&limiter, &limit, "2/month credits 3", None).await.unwrap_err();
        assert!(
            ["running total", "5 are spent", "credits 8"].iter().all(|words| error.contains(words)),
            "{error}"
        );
        set(&limiter, &limit, "0/month credits 0", None).await.unwrap();
    }
}

#[tokio::test]
async fn failed_requests_that_overlap_others_leave_the_credits_unspent_and_each_day_right() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let (limit, key) = (plan("5/month credits 5"), key());
        clock.set(ms(START));
        let failing = join_all((0..5).map(|_| limiter.reserve(&limit, &key, 1))).await;
        clock.advance(ms(DAY));
        assert_eq!(burst(&limiter, &limit, &key, 5).await, 5);
        for reservation in failing {
            reservation.unwrap().settle_and_wait(0).await.unwrap();
        }
        assert_eq!(balance(&limiter, &limit).await, [5, 5, 0]);
        let report = limiter.report(&limit, &key, time(START)..time(START + 2 * DAY)).await.unwrap();
        let days = Vec::from_iter(report.days().map(|day| (day.time().start, day.units(), day.credits())));
        assert_eq!(days, [(time(START + DAY), 5, 0)]);
    }
}

#[tokio::test]
async fn a_refund_gives_back_overage_then_credits_then_the_limit() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limit = plan("10/month credits 5 overage 5");
        charge(&limiter, &limit, 18).await.unwrap();
        clock.advance(ms(120_000));
        for (units, expected) in [(2, [11, 0, 1]), (3, [10, 2, 0]), (4, [9, 5, 0]), (99, [0, 5, 0])] {
            limiter.refund([Charge::new(&limit, &key()).cost(units)]).await.unwrap();
            assert_eq!(balance(&limiter, &limit).await, expected);
        }
    }
}

#[tokio::test]
async fn credits_from_before_a_reset_or_from_another_window_stay_spent() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limit = plan("5/day in UTC credits 10");
        for is_reset in [true, false] {
            charge(&limiter, &limit, 7 - used(&limiter, &limit).await).await.unwrap();
            clock.advance(ms(if is_reset { 1 } else { DAY }));
            if is_reset {
                limiter.reset(&limit, &key()).await.unwrap();
            }
            let credits = balance(&limiter, &limit).await[1];
            limiter.reserve(&limit, &key(), 3).await.unwrap().settle_and_wait(1).await.unwrap();
            assert_eq!(balance(&limiter, &limit).await, [1, credits, 0]);
        }
    }
}

#[tokio::test]
async fn pending_usage_takes_the_credits_of_a_top_up() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = hasty(relay.url());
    let [old, new] = [5, 20].map(|credits| plan(&format!("10/month credits {credits} overage unlimited")));
    has_caught_up(&limiter).await;
    charge(&limiter, &old, 4).await.unwrap();
    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    assert_eq!(burst(&limiter, &old, &key(), 15).await + burst(&limiter, &new, &key(), 11).await, 26);
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(balance(&redis.limiter(), &new).await, [10, 0, 0]);
}

#[tokio::test]
async fn a_plan_without_overage_has_none_after_an_override() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limit = plan("2000/month");
        set(&limiter, &limit, "5000/month", None).await.unwrap();
        charge(&limiter, &limit, 5000).await.unwrap();
        limiter.clear_override(&limit, &key()).await.unwrap();
        assert_eq!(balance(&limiter, &limit).await, [5000, 0, 0]);
    }
}

#[tokio::test]
async fn two_billing_periods_of_one_name_in_a_request_are_refused() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let charges = ["10000/month", "100/day in UTC"].map(|rate| Charge::new(&plan(rate), &key()));
        let denied = limiter.check_all(charges).await.unwrap_err();
        let error = denied.store_error().unwrap();
        assert!(error.kind() == StoreErrorKind::Invalid && error.to_string().contains("a name of its own"));
        assert_eq!(used(&limiter, &plan("10000/month")).await, 0);
    }
}

#[tokio::test]
async fn an_override_replaces_only_the_nearest_of_two_rates_of_its_name() {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        let limits = ["10/s", "120/h"].map(plan);
        set(&limiter, &limits[0], "50/s", None).await.unwrap();
        for admitted in [50, 50, 20, 0] {
            let requests =
                (0..60).map(|_| limiter.check_all(limits.iter().map(|limit| Charge::new(limit, &key()))));
            assert_eq!(join_all(requests).await.iter().flatten().count(), admitted);
            clock.advance(ms(2000));
        }
    }
}

#[tokio::test]
async fn a_reset_leaves_no_unused_lease_on_the_invoice() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), plan("1000000/month").leased().unwrap());
    let mut served = 0;
    until("it holds a lease", async || {
        served += 1;
        limiter.check(&limit, &key()).await.unwrap().decided_by() == tower_weir::DecidedBy::Lease
    })
    .await;
    limiter.reset(&limit, &key()).await.unwrap();
    limiter.flush().await;
    let now = std::time::SystemTime::now();
    assert_eq!(limiter.spent(&limit, &key(), now - ms(DAY)..now + ms(DAY)).await.unwrap(), served);
}

#[tokio::test]
async fn two_reservations_are_extended_together_or_not_at_all() {
    let redis = Redis::start();
    for limiter in redis.both_stores(&clock()) {
        let limits = [("org", 100), ("user", 15), ("calls", 9)]
            .map(|(name, limit)| Limit::new(name, Quota::per_month(limit)));
        let allowed =
            limiter.check_all(limits.iter().map(|limit| Charge::new(limit, &key()).cost(5))).await.unwrap();
        let tokens = allowed.reservations(["org", "user"]);
        tokens.extend(10).await.unwrap();
        tokens.extend(1).await.unwrap_err();
        assert_eq!(join_all(limits.iter().map(|limit| used(&limiter, limit))).await, [15, 15, 5]);
        tokens.settle_and_wait(12).await.unwrap();
        assert_eq!(join_all(limits.iter().map(|limit| used(&limiter, limit))).await, [12, 12, 5]);
    }
}

#[tokio::test]
async fn a_reset_frees_no_slot_that_is_in_use() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("streams", Quota::concurrent(2)));
    let _held =
        [limiter.acquire(&limit, &key()).await.unwrap(), limiter.acquire(&limit, &key()).await.unwrap()];
    limiter.reset(&limit, &key()).await.unwrap();
    redis.limiter().acquire(&limit, &key()).await.unwrap_err();
    redis.limiter().acquire(&limit, &Key::id("bob")).await.map(drop).unwrap();
}
