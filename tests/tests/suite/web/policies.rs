//! Plans, costs and login protection.

use std::sync::Arc;

use axum::{Extension, Router, body::Body, routing::get};
use futures_util::{StreamExt, future::join_all, stream};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tower_weir::{Allowed, FailurePolicy, Key, KeyBy, Limit, Quota, Rule, Rules};
use weir_tests::{
    ms, until,
    web::{Site, call, serve},
};

use super::{Bench, budget, echo, rule, statuses};

#[tokio::test]
async fn an_upgrade_applies_on_the_next_request() {
    let bench = Bench::new();
    for name in ["plain", "async"] {
        let plan = Arc::new(Mutex::new(None));
        let current = plan.clone();
        let rule = match name {
            "plain" => rule(name, 2).quota_fn(move |_| *current.lock()),
            _ => rule(name, 2).quota_async_fn(move |_| {
                let plan = *current.lock();
                async move { tokio::spawn(async move { plan }).await }
            }),
        };
        let app = bench.app(rule);
        for (quota, expected) in [
            (None, 2),
            (Some(Quota::per_minute(5)), 3),
            (Some(Quota::per_hour(4)), 4),
            (Some(Quota::unlimited()), 50),
        ] {
            *plan.lock() = quota;
            assert_eq!(budget(&app, "/", &[]).await, expected, "{name} {quota:?}");
        }
        assert_eq!(call(&app, "/", &[]).await.header("ratelimit-limit"), "");
    }
}

#[tokio::test]
async fn an_override_wins_for_its_key_alone() {
    let bench = Bench::new();
    let rule = rule("api", 1).key(KeyBy::query("key")).quota_fn(|_| Some(Quota::per_minute(2)));
    let app = bench.app(rule.quota_for(Key::secret("partner"), Quota::per_minute(7)));
    assert_eq!([budget(&app, "/?key=partner", &[]).await, budget(&app, "/?key=other", &[]).await], [7, 2]);
}

#[tokio::test]
async fn a_failed_lookup_follows_the_failure_policy() {
    let bench = Bench::new();
    for (policy, expected) in [
        (FailurePolicy::Open, [200, 200]),
        (FailurePolicy::Closed, [503, 503]),
        (FailurePolicy::Local, [200, 429]),
    ] {
        let rule = |name| Rule::from(Limit::new(name, Quota::per_minute(1)).on_failure(policy));
        let by_key = rule("key").key(KeyBy::from_async_fn(|_| async { Err("the database is down") }));
        for failing in [by_key, rule("quota").quota_async_fn(|_| async { Err("the database is down") })] {
            assert_eq!(statuses(&bench.app(failing), &["/", "/"], &[]).await, expected);
        }
    }
    assert_eq!(bench.redis.script_calls(), 0);
}

#[tokio::test]
async fn cost_is_fixed_or_computed() {
    let bench = Bench::new();
    assert_eq!(budget(&bench.app(rule("fixed", 10).cost(3)), "/", &[]).await, 3);
    let app = bench.app(rule("computed", 10).cost_fn(|request| request.uri.path()[1..].parse().unwrap()));
    assert_eq!(
        statuses(&app, &["/6", "/5", "/18446744073709551615", "/4", "/0", "/1"], &[]).await,
        [200, 429, 429, 200, 200, 429]
    );
}

#[tokio::test]
async fn a_handler_settles_what_an_outer_layer_charged_when_its_stream_ends() {
    let bench = Bench::new();
    let gate = Arc::new(Semaphore::new(0));
    let (opened, alive) = (gate.clone(), Arc::new(()));
    let streams = Arc::downgrade(&alive);
    let complete = async move |Extension(allowed): Extension<Allowed>| {
        let alive = streams.upgrade();
        let last = async move {
            let _alive = alive;
            opened.acquire().await.unwrap().forget();
            allowed.reservation("tokens").settle(25);
            "end"
        };
        Body::from_stream(stream::iter(["start"]).chain(stream::once(last)).map(std::io::Result::Ok))
    };
    let (tokens, calls) =
        (Limit::new("tokens", Quota::per_day(1000)), Limit::new("calls", Quota::per_day(1000)));
    let app = Router::new().route("/", get(complete)).layer(bench.layer(Rule::from(calls.clone())));
    let site = Site::new(serve(app.layer(bench.layer(Rule::from(tokens.clone()).cost(400)))).await);
    let left = async |limit| bench.limiter.peek(limit, &Key::ip([127, 0, 0, 1])).await.unwrap().remaining();

    let streaming = site.open("/", &[], ()).await;
    assert_eq!(left(&tokens).await, 600);
    gate.add_permits(1);
    assert_eq!(weir_tests::web::Reply::read(streaming).await.body, "startend");
    assert_eq!((left(&tokens).await, left(&calls).await), (975, 999));

    drop(site.open("/", &[], ()).await);
    until("the abandoned stream is dropped", async || Arc::strong_count(&alive) == 1).await;
    assert_eq!(left(&tokens).await, 575, "a dropped reservation keeps its estimate");
}

fn failed_logins() -> Rule {
    Rule::from(Limit::new("login", Quota::per_minute(3)).block_for(ms(900_000)).unwrap())
        .count_statuses([StatusCode::UNAUTHORIZED])
}

#[tokio::test]
async fn only_failures_count_and_a_breach_blocks_on_every_instance() {
    let bench = Bench::new();
    let app = bench.app(Rules::builder().rule(failed_logins()).rule(rule("all", 60)).build().unwrap());
    assert_eq!(budget(&app, "/", &[]).await, 50);
    assert_eq!(budget(&app, "/", &["x-status: 401"]).await, 3);
    bench.clock.advance(ms(120_000));
    let elsewhere =
        echo().layer(tower_weir::RateLimitLayer::new(bench.redis.limiter_at(&bench.clock), failed_logins()));
    assert_eq!(call(&elsewhere, "/", &[]).await.header("retry-after"), "780");
}

#[tokio::test]
async fn a_refund_by_status_leaves_an_enclosing_layer_alone() {
    let bench = Bench::new();
    let app = bench.app(failed_logins().key(KeyBy::global())).layer(bench.layer(rule("login", 5)));
    assert_eq!(budget(&app, "/", &[]).await, 5);
}

#[tokio::test]
async fn parallel_guesses_cannot_all_pass() {
    let bench = Bench::new();
    let app = bench.app(failed_logins());
    let replies = join_all((0..40).map(|_| call(&app, "/", &["x-status: 401"]))).await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 401).count(), 3);
}

#[tokio::test]
async fn a_refund_that_fails_leaves_the_response_unchanged() {
    let Bench { redis, limiter, .. } = Bench::new();
    let redis = Arc::new(Mutex::new(redis));
    let handler = async move || {
        redis.lock().process.kill();
        "welcome"
    };
    let rule = Rule::from(Limit::new("login", Quota::per_minute(3)).on_failure(FailurePolicy::Closed));
    let layer = tower_weir::RateLimitLayer::new(limiter, rule.count_statuses([StatusCode::UNAUTHORIZED]));
    let reply = call(&Router::new().route("/", get(handler)).layer(layer), "/", &[]).await;
    assert_eq!((reply.status, &*reply.body), (200, "welcome"));
}
