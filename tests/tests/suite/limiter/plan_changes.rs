//! `used` is what was spent inside the window that is asked for. `START` is 22 September 2026.

use tower_weir::{Charge, Limit, Limiter, ManualClock, Quota, StoreErrorKind};
use weir_tests::{Redis, ms};

use super::{DAY, START, between, charge, clock, key, remaining, spent, time, used};

const HOUR: u64 = DAY / 24;
const OCTOBER: u64 = START + 9 * DAY;

fn plan(quota: Quota) -> Limit {
    Limit::new("tokens", quota)
}

fn rate(text: &str) -> Limit {
    plan(text.parse().unwrap())
}

async fn in_both_stores(test: impl AsyncFn(&Limiter, &ManualClock)) {
    let (redis, clock) = (Redis::start(), clock());
    for limiter in redis.both_stores(&clock) {
        clock.set(ms(START));
        test(&limiter, &clock).await;
    }
}

#[tokio::test]
async fn a_request_under_the_old_cycle_carries_nothing_into_the_new() {
    in_both_stores(async |limiter, clock| {
        let (old, new) = (
            plan(between(1000, START, START + 30 * DAY)),
            plan(between(5000, START + 5000, START + 30 * DAY)),
        );
        charge(limiter, &old, 900).await.unwrap();
        clock.set(ms(START + 6000));
        charge(limiter, &new, 10).await.unwrap();
        charge(limiter, &old, 1).await.unwrap();
        assert_eq!((used(limiter, &new).await, used(limiter, &old).await), (11, 911));
    })
    .await;
}

#[tokio::test]
async fn an_early_renewal_counts_only_what_was_spent_in_the_overlap() {
    in_both_stores(async |limiter, clock| {
        let (old, end) = (plan(between(1000, START, START + 30 * DAY)), START + 30 * DAY);
        charge(limiter, &old, 999).await.unwrap();
        clock.set(ms(end - HOUR / 2));
        charge(limiter, &old, 1).await.unwrap();
        clock.set(ms(end));
        assert_eq!(used(limiter, &plan(between(1000, end - HOUR, end + 30 * DAY))).await, 1);
    })
    .await;
}

#[tokio::test]
async fn another_day_zone_or_period_counts_what_lies_inside_it() {
    in_both_stores(async |limiter, clock| {
        for (at, cost) in [(0, 1), (2 * DAY - HOUR, 10), (3 * DAY, 100)] {
            clock.set(ms(START + at));
            charge(limiter, &rate("1000/month"), cost).await.unwrap();
        }
        for (text, expected) in [
            ("1000/month starts 24", 100),
            ("1000/month in Asia/Tokyo starts 24", 110),
            ("1000/year", 111),
            ("1000/quarter", 111),
        ] {
            assert_eq!(used(limiter, &rate(text)).await, expected, "{text}");
        }
        assert_eq!(used(limiter, &plan(between(1000, START + 1, START + 9 * DAY))).await, 110);
    })
    .await;
}

#[tokio::test]
async fn an_override_keeps_the_window_credits_and_overage_of_its_key() {
    in_both_stores(async |limiter, clock| {
        let (own, yearly) =
            (rate("1000/month starts 15 credits 5 overage 7"), plan(between(9, START, START + 365 * DAY)));
        limiter.set_override(&rate("1/month"), &key(), Quota::per_month(2000), None).await.unwrap();
        charge(limiter, &own, 2012).await.unwrap();
        clock.set(ms(OCTOBER + DAY));
        assert_eq!(charge(limiter, &own, 1).await.unwrap_err().retry_after(), Some(ms(13 * DAY)));

        let in_force = async |limit: &Limit| limiter.peek(limit, &key()).await.unwrap().limit().quota();
        assert_eq!(
            in_force(&plan(between(9, START, START + 31 * DAY))).await,
            between(2000, START, START + 31 * DAY)
        );
        for other in [yearly, plan(between(9, START, START + DAY))] {
            assert_eq!(in_force(&other).await, Quota::per_month(2000));
        }
        limiter
            .set_override(&own, &key(), "0/month starts 2 overage 0".parse().unwrap(), None)
            .await
            .unwrap();
        assert_eq!(in_force(&own).await.to_string(), "0/month starts 2 credits 5 overage 0");
    })
    .await;
}

#[tokio::test]
async fn nothing_is_forgiven_when_an_override_ends() {
    in_both_stores(async |limiter, clock| {
        let limit = rate("1000/month");
        limiter.set_override(&limit, &key(), Quota::per_month(2000), Some(ms(HOUR))).await.unwrap();
        clock.set(ms(START + 2 * DAY));
        let usages = limiter.reserve(&limit, &key(), 1).await.unwrap().settle_and_wait(1500).await.unwrap();
        assert_eq!((usages[0].used(), used(limiter, &limit).await), (1500, 1500));
    })
    .await;
}

#[tokio::test]
async fn a_record_that_is_dated_in_the_future_counts_now() {
    in_both_stores(async |limiter, clock| {
        let limit = rate("1000/month");
        clock.set(ms(OCTOBER - 1000));
        let units = Charge::new(&limit, &key()).cost(4).made_at(time(OCTOBER + 1000));
        assert_eq!(limiter.record([units]).await.unwrap()[0].used(), 4);
        assert_eq!(spent(limiter, &limit, START, OCTOBER).await, 4);
    })
    .await;
}

#[tokio::test]
async fn late_records_and_refunds_go_to_their_own_window() {
    in_both_stores(async |limiter, clock| {
        let (limit, eve) = (rate("1000/month"), OCTOBER - HOUR);
        let units = |cost| [Charge::new(&limit, &key()).cost(cost).made_at(time(eve - 5))];
        clock.set(ms(eve));
        charge(limiter, &limit, 100).await.unwrap();
        let reservation = limiter.reserve(&limit, &key(), 50).await.unwrap();
        clock.set(ms(OCTOBER));
        charge(limiter, &limit, 7).await.unwrap();
        limiter.refund(units(30)).await.unwrap();
        reservation.settle(10);
        let usages = limiter.record(units(4)).await.unwrap();
        assert_eq!((usages[0].used(), spent(limiter, &limit, START, OCTOBER).await), (7, 84));

        let hourly = Limit::new("hourly", "10/h fixed-window".parse().unwrap());
        for at in [eve, OCTOBER] {
            limiter.record([Charge::new(&hourly, &key()).made_at(time(at))]).await.unwrap();
        }
        assert_eq!(remaining(limiter, &hourly).await, 9);
        let error =
            limiter.record([Charge::new(&limit, &key()).made_at(time(eve / 1000))]).await.unwrap_err();
        assert!(error.kind() == StoreErrorKind::Invalid && error.to_string().contains("its unit"), "{error}");
        let error = limiter.spent(&hourly, &key(), time(0)..time(eve)).await.unwrap_err();
        assert!(error.to_string().contains("only a billing period"), "{error}");
    })
    .await;
}

#[tokio::test]
async fn a_reset_leaves_the_invoice_and_an_unblock_leaves_the_usage() {
    in_both_stores(async |limiter, _| {
        let (limit, short) = (rate("10/month credits 5"), Limit::new("short", Quota::per_hour(20)));
        for limit in [&limit, &short] {
            charge(limiter, limit, 12).await.unwrap();
            limiter.block(limit, &key(), ms(HOUR)).await.unwrap();
            assert!(charge(limiter, limit, 1).await.is_err());
            limiter.unblock(limit, &key()).await.unwrap();
            charge(limiter, limit, 1).await.unwrap();
        }
        assert_eq!((remaining(limiter, &limit).await, remaining(limiter, &short).await), (2, 7));
        limiter.block(&limit, &key(), ms(HOUR)).await.unwrap();
        limiter.reset(&limit, &key()).await.unwrap();
        let usage = charge(limiter, &limit, 3).await.unwrap().usages().next().cloned().unwrap();
        assert_eq!((usage.used(), usage.credits(), spent(limiter, &limit, START, OCTOBER).await), (3, 2, 13));
    })
    .await;
}

#[tokio::test]
async fn a_billing_period_gives_its_end_before_anything_is_used() {
    in_both_stores(async |limiter, _| {
        assert_eq!(limiter.peek(&rate("1/month"), &key()).await.unwrap().reset(), ms(9 * DAY));
    })
    .await;
}

#[tokio::test]
async fn a_reset_clears_a_billing_period_that_cannot_be_read_and_makes_none() {
    let redis = Redis::start();
    redis.run("SET rl:v1:{id:alice}:tokens:bill junk");
    for _ in 0..2 {
        redis.limiter_at(&clock()).reset(&rate("1/month"), &key()).await.unwrap();
        assert_eq!(redis.keys(), [""; 0]);
    }
}
