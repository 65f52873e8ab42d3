use axum::Router;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_weir::{Key, KeyBy, Limit, Limiter, RateLimitLayer, Rule, Rules, config::Config};
use weir_tests::{ms, web::call};

use super::{echo, rule};
use crate::limiter::following_clock;

fn limiter() -> Limiter {
    Limiter::builder().clock(following_clock()).max_waiters(4).in_memory()
}

fn waiting(rate: &str, max_wait: u64) -> Rule {
    Rule::new("api", rate.parse().unwrap()).key(KeyBy::global()).max_wait(ms(max_wait))
}

/// The status of each of so many requests at once, and the second at which it came.
async fn answers(app: &Router, requests: usize) -> Vec<(u16, u64)> {
    let start = Instant::now();
    join_all((0..requests).map(|_| async { (call(app, "/", &[]).await.status, start.elapsed().as_secs()) }))
        .await
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_if_its_turn_can_come_in_time_and_is_refused_at_once_if_not() {
    let rules =
        Config::parse("[[limit]]\nname = 'a'\nrate = '1/s burst 1'\nmax_wait = '2500ms'").unwrap().rules();
    let app = echo().layer(RateLimitLayer::new(limiter(), rules));
    assert_eq!(answers(&app, 5).await, [(200, 0), (200, 1), (200, 2), (429, 0), (429, 0)]);

    let app = echo().layer(RateLimitLayer::new(limiter(), waiting("2/s", 1500)));
    assert_eq!(answers(&app, 5).await, [(200, 0), (200, 0), (200, 1), (200, 1), (429, 0)]);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_bounded() {
    let app = echo().layer(RateLimitLayer::new(limiter(), waiting("1/s", 60_000)));
    assert_eq!(answers(&app, 6).await, [(200, 0), (200, 1), (200, 2), (200, 3), (200, 4), (429, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_without_a_wait_still_denies_at_once() {
    let rules = Rules::builder().rule(waiting("1/s", 60_000)).rule(rule("strict", 2)).build().unwrap();
    let app = echo().layer(RateLimitLayer::new(limiter(), rules));
    assert_eq!(answers(&app, 3).await, [(200, 0), (200, 1), (429, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_turn_is_taken_gets_429_when_its_time_is_up() {
    let (limiter, rule) = (limiter(), waiting("1 concurrent", 2000));
    let _held = limiter.acquire(rule.limit(), &Key::global()).await.unwrap();
    assert_eq!(answers(&echo().layer(RateLimitLayer::new(limiter, rule)), 2).await, [(429, 2), (429, 2)]);
}

#[tokio::test(start_paused = true)]
async fn only_a_real_denial_starts_a_block() {
    let limit = Limit::new("api", "1/s".parse().unwrap()).block_for(ms(60_000)).unwrap();
    for (max_wait, second, blocks) in [(1500, (200, 1), false), (500, (429, 0), true)] {
        let (limiter, rule) =
            (limiter(), Rule::from(limit.clone()).key(KeyBy::global()).max_wait(ms(max_wait)));
        assert_eq!(answers(&echo().layer(RateLimitLayer::new(limiter.clone(), rule)), 2).await[1], second);
        assert_eq!(limiter.peek(&limit, &Key::global()).await.unwrap().blocked_for().is_some(), blocks);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_holds_no_readiness_of_the_inner_service() {
    let rules = Rules::builder().route("/slow", waiting("1/min", 600_000)).build().unwrap();
    let inner = service_fn(async |_: http::Request<()>| Ok::<_, std::io::Error>(http::Response::new(())));
    let service = ServiceBuilder::new()
        .layer(RateLimitLayer::new(limiter(), rules))
        .concurrency_limit(1)
        .service(inner);
    let get = |path| service.clone().oneshot(http::Request::get(path).body(()).unwrap());
    get("/slow").await.unwrap();
    let waiter = tokio::spawn(get("/slow"));
    sleep(ms(100)).await;
    timeout(ms(100), get("/other")).await.unwrap().unwrap();
    assert_eq!(waiter.await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_sees_an_override_a_reload_a_new_plan_and_a_refund_within_a_second() {
    for change in ["override", "reload", "removal", "plan", "refund"] {
        let (limiter, plan) = (limiter(), std::sync::Arc::new(std::sync::OnceLock::new()));
        let its_plan = plan.clone();
        let rule = waiting("1/min", 600_000).quota_fn(move |_| its_plan.get().copied());
        let (limit, raised) = (rule.limit().with_quota(rule.limit().quota()), "9/min".parse().unwrap());
        let layer = RateLimitLayer::new(limiter.clone(), rule);
        let app = echo().layer(layer.clone());
        let meanwhile = async {
            sleep(ms(3000)).await;
            match change {
                "override" => limiter.set_override(&limit, &Key::global(), raised, None).await.unwrap(),
                "reload" => layer.set_rules(waiting("9/min", 600_000)),
                "removal" => layer.set_rules(super::rule("other", 1)),
                "plan" => plan.set(raised).unwrap(),
                _ => _ = limiter.refund([tower_weir::Charge::new(&limit, &Key::global())]).await.unwrap(),
            }
        };
        assert_eq!(tokio::join!(answers(&app, 2), meanwhile).0, [(200, 0), (200, 3)], "{change}");
    }
}
