use axum::{Router, body::Body, http::Request};
use futures_util::future::join_all;
use tower::ServiceExt;
use tower_weir::{Charge, Key, KeyBy, Limit, Limiter, Quota, RateLimitLayer, RedisConfig, Rule, Rules};
use weir_tests::{Cluster, Fault, Redis, Relay, ms, patient, until};

use super::{DAY, START, burst, charge, clock, key, spent};

const OCTOBER: u64 = START + 9 * DAY;

fn plan(text: &str) -> Limit {
    Limit::new("tokens", text.parse().unwrap())
}

/// What is used, the credits left, and the overage.
async fn balance(limiter: &Limiter, limit: &Limit) -> [u64; 3] {
    let usage = limiter.peek(limit, &key()).await.unwrap();
    [usage.used(), usage.credits(), usage.overage()]
}

#[tokio::test]
async fn a_charge_spans_limit_credits_and_overage_and_a_refund_undoes_that_in_reverse() {
    let (redis, limit) = (Redis::start(), plan("100/month credits 50 overage 30"));
    for limiter in redis.both_stores(&clock()) {
        for (cost, expected) in [(160, [110, 0, 10]), (120, [100, 30, 0]), (60, [60, 50, 0]), (0, [0, 50, 0])]
        {
            let own = Limit::new(cost.to_string(), limit.quota());
            limiter.reserve(&own, &key(), 170).await.unwrap().settle(cost);
            assert_eq!(balance(&limiter, &own).await, expected);
        }
        limiter.reserve(&limit, &key(), 1).await.unwrap().settle(200);
        assert!(charge(&limiter, &limit, 0).await.is_err());
        // A top-up pays for no debt, and works at once. An upgrade absorbs the overage.
        let topped_up = plan("100/month credits 60 overage 30");
        charge(&limiter, &topped_up, 4).await.unwrap();
        assert_eq!(balance(&limiter, &topped_up).await, [150, 6, 30]);
        assert_eq!(balance(&limiter, &plan("500/month credits 60")).await, [150, 6, 0]);
        limiter.refund([Charge::new(&topped_up, &key()).cost(60)]).await.unwrap();
        // The refund undoes 50 units past the limit, and then 10 of the credits.
        assert_eq!(balance(&limiter, &topped_up).await, [100, 16, 0]);
    }
}

#[tokio::test]
async fn spent_credits_never_expire_and_the_saved_total_outlasts_lost_data() {
    let redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), plan("1/day in UTC credits 9"));
    for (cost, expires) in [(1, true), (2, false)] {
        charge(&limiter, &limit, cost).await.unwrap();
        assert_eq!(redis.get::<i64>("PTTL rl:v1:{id:alice}:tokens:bill") > 0, expires);
    }
    for _ in 0..2 {
        charge(&limiter, &plan("50/day in UTC credits 9"), 1).await.unwrap();
    }
    assert_eq!(redis.get::<i64>("PTTL rl:v1:{id:alice}:tokens:bill"), -1);
    redis.run("FLUSHALL");
    let saved = plan("0/month credits 9 spent 8");
    charge(&limiter, &saved, 1).await.unwrap();
    assert_eq!(charge(&limiter, &saved, 1).await.unwrap_err().retry_after(), None);
}

#[tokio::test]
async fn a_total_that_was_saved_during_a_reservation_does_not_undo_its_refund() {
    let (redis, saved) = (Redis::start(), plan("0/month credits 9 spent 5"));
    for limiter in redis.both_stores(&clock()) {
        limiter.reserve(&plan("0/month credits 9"), &key(), 5).await.unwrap().settle(1);
        charge(&limiter, &saved, 1).await.unwrap();
        assert_eq!(balance(&limiter, &saved).await, [0, 7, 0]);
    }
}

async fn race(config: RedisConfig) {
    let limit = plan("100/month credits 70 overage 33");
    let limiters = [(); 3].map(|()| patient().clock(clock()).redis(config.clone()).unwrap());
    let passed =
        join_all(limiters.iter().map(async |limiter| burst(limiter, &limit, &key(), 150).await)).await;
    assert_eq!((passed.iter().sum::<usize>(), balance(&limiters[0], &limit).await), (203, [133, 0, 33]));
}

#[tokio::test(flavor = "multi_thread")]
async fn exactly_limit_credits_and_overage_pass_in_a_race() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    race(redis.url().into()).await;
    race(cluster.config()).await;
}

#[tokio::test]
async fn extensions_are_settled_with_their_reservation() {
    let (redis, limit) = (Redis::start(), plan("100/month credits 50"));
    for limiter in redis.both_stores(&clock()) {
        let rate = Limit::new("rate", Quota::per_hour(1000));
        let reservation =
            limiter.reserve_all([&limit, &rate].map(|limit| Charge::new(limit, &key()))).await.unwrap();
        for _ in 0..70 {
            reservation.extend(2).await.unwrap();
        }
        assert!(reservation.extend(10).await.is_err());
        assert_eq!(balance(&limiter, &limit).await, [100, 9, 0]);
        let usages = reservation.settle_and_wait(110).await.unwrap();
        assert_eq!([usages[0].credits(), usages[1].used()], [40, 110]);
        assert_eq!(reservation.extend(5).await.unwrap()[0].credits(), 35);
    }
}

#[tokio::test]
async fn usage_from_an_outage_arrives_in_its_own_window_and_takes_credits_as_it_would_have() {
    let (redis, clock) = (Redis::start(), clock());
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = Limiter::builder().timeout(ms(2000)).clock(clock.clone()).redis(relay.url()).unwrap();
    let (limit, topped_up) = (plan("10/month credits 8 overage 3"), plan("10/month credits 20 overage 3"));
    let reservation = limiter.reserve(&limit, &key(), 14).await.unwrap();
    relay.set(Fault::Down);
    crate::outages::knows_of_outage(&limiter).await;
    reservation.settle(12);
    limiter.flush_for(ms(100)).await.unwrap_err();
    assert_eq!(burst(&limiter, &limit, &key(), 20).await, 9);
    assert_eq!(burst(&limiter, &topped_up, &key(), 2).await, 2);
    clock.set(ms(OCTOBER));
    assert_eq!(burst(&limiter, &topped_up, &key(), 11).await, 11);

    relay.set(Fault::None);
    until("all has arrived", async || {
        limiter.flush().await;
        limiter.health().owed() == 0
    })
    .await;
    let reader = redis.limiter_at(&clock);
    assert_eq!(
        (spent(&reader, &limit, START, OCTOBER).await, balance(&reader, &topped_up).await),
        (13, [10, 9, 0])
    );
}

#[tokio::test]
async fn headers_say_that_nothing_remains_only_when_nothing_is_admitted() {
    let remaining = async |rates: &[&str]| {
        let rule = |rate: &&str| Rule::new(rate, rate.parse().unwrap()).key(KeyBy::global());
        let rules = rates.iter().map(rule).fold(Rules::builder(), |rules, rule| rules.rule(rule));
        let layer = RateLimitLayer::new(patient().clock(clock()).in_memory(), rules.build().unwrap());
        let (app, mut seen) = (Router::new().fallback(async || "").layer(layer), Vec::new());
        for _ in 0..4 {
            let response = app.clone().oneshot(Request::new(Body::empty())).await.unwrap();
            let [left, reset] =
                ["remaining", "reset"].map(|name| response.headers().get(format!("ratelimit-{name}")));
            assert_eq!(left.is_some(), reset.is_some());
            seen.push(format!(
                "{} {}",
                response.status().as_u16(),
                left.map_or("-", |left| left.to_str().unwrap())
            ));
        }
        seen
    };
    assert_eq!(remaining(&["1/month credits 1 overage 1"]).await, ["200 2", "200 1", "200 0", "429 0"]);
    assert_eq!(remaining(&["0/month overage unlimited"]).await, ["200 -"; 4]);
    assert_eq!(remaining(&["9/min", "1 concurrent", "99/month"]).await, ["200 8", "200 7", "200 6", "200 5"]);
}

#[tokio::test]
async fn an_unlimited_overage_only_meters() {
    let (limiter, limit) = (Limiter::in_memory(), plan("0/month overage unlimited"));
    let allowed = limiter.check_all([Charge::new(&limit, &Key::global()).cost(1 << 40)]).await.unwrap();
    let json = serde_json::to_value(allowed.usages().next().unwrap()).unwrap();
    assert_eq!([&json["used"], &json["overage"], &json["credits"]], [1_u64 << 40, 1 << 40, 0]);
}
