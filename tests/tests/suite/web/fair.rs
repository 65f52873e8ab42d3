use std::time::UNIX_EPOCH;

use http::{HeaderName, Request};
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::{
    BoxError, Key, KeyBy, Limit, Mode, Quota, Rule, Rules, ThrottleLayer, config::Config, internal,
    replay::Replay,
};
use weir_tests::{ms, until, web::call};

use super::{Bench, budget, in_memory};
use crate::limiter::says;

fn file(rest: &str) -> String {
    format!("[[limit]]\nname = 'pool'\nfair_by = 'id:x-tenant'\n{rest}")
}

fn rules(rest: &str) -> Rules {
    Config::parse(&file(rest)).unwrap().rules()
}

#[tokio::test]
async fn each_tenant_is_told_what_it_could_spend() {
    let app = Bench::new().app(rules("rate = '40/h'\nweights = { acme = 3 }"));
    assert_eq!(call(&app, "/", &["x-tenant: loud"]).await.header("ratelimit-remaining"), "20");
    assert_eq!(budget(&app, "/", &["x-tenant: loud"]).await, 20);
    let refused = call(&app, "/", &["x-tenant: loud"]).await;
    assert_eq!((&refused.json()["short"], refused.header("ratelimit-remaining")), (&"share".into(), "0"));
    assert_eq!(budget(&app, "/", &["x-tenant: acme"]).await, 8);
    // A request without a tenant is its address's.
    assert_eq!(budget(&app, "/", &[]).await, 1);
    assert_eq!(call(&app, "/", &["x-tenant: a", "x-tenant: b"]).await.status, 400);
}

#[tokio::test]
async fn a_request_without_a_tenant_follows_missing_key() {
    for (word, status) in [("skip", 200), ("reject", 400), ("ip", 429)] {
        let reply = call(&in_memory(rules(&format!("rate = '0/h'\nmissing_key = '{word}'"))), "/", &[]).await;
        assert!(reply.status == status && reply.body.contains("id:x-tenant") == (status == 400), "{word}");
    }
}

#[tokio::test]
async fn plans_overrides_lookups_and_shadow_mode_keep_the_tenant() {
    let by_lookup = KeyBy::from_async_fn(|request| {
        let tenant = request.headers.get("x-tenant").map(|name| Key::id(name.to_str().unwrap()));
        async move { Ok::<_, BoxError>(tenant) }
    });
    let (bench, hourly) = (Bench::new(), |units| Quota::per_hour(units));
    let rule =
        Rule::new("pool", hourly(1)).fair_by(by_lookup).quota_fn(move |_| Some(hourly(20))).weight_fn(|_| 2);
    let (app, limit) = (bench.app(rule.clone()), rule.limit().with_quota(hourly(20)));
    assert_eq!(budget(&app, "/", &["x-tenant: a"]).await, 13);
    bench.limiter.set_override(&limit, &Key::global(), hourly(40), None).await.unwrap();
    assert_eq!(budget(&app, "/", &["x-tenant: a"]).await, 12);
    says(
        bench.limiter.set_override(&limit, &Key::global(), Quota::per_month(1), None).await,
        &["token bucket"],
    );

    let by_header = KeyBy::header_id(HeaderName::from_static("x-tenant"));
    let trial = Rule::new("trial", hourly(20)).fair_by(by_header).mode(Mode::Shadow);
    assert_eq!(budget(&bench.app(trial.clone()), "/", &["x-tenant: a"]).await, 50);
    until("the share is counted", async || {
        bench.limiter.peek(trial.limit(), &Key::global()).await.unwrap().used() == 11
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_throttle_finds_the_tenant_in_each_call() {
    let limiter = tower_weir::Limiter::builder().clock(crate::limiter::clock()).in_memory();
    let layer = ThrottleLayer::new(limiter, Limit::new("pool", Quota::per_hour(8)), Key::global());
    let client = layer
        .fair_by(|tenant: &u8| (Key::id(tenant), 1))
        .layer(service_fn(async |_: u8| Ok::<_, BoxError>(())));
    let mut went = Vec::new();
    for tenant in [0, 0, 0, 0, 0, 0, 1] {
        went.push(tokio::time::timeout(ms(1000), client.clone().oneshot(tenant)).await.is_ok());
    }
    assert_eq!(went, [true, true, true, true, true, false, true]);
}

#[test]
fn a_replay_reports_each_tenant() {
    let mut replay = Replay::new(rules("rate = '40/h'"));
    for tenant in ["loud"; 100].into_iter().chain(["quiet"; 3]) {
        replay.request(
            UNIX_EPOCH,
            &Request::get("/").header("x-tenant", tenant).body(()).unwrap().into_parts().0,
            None,
        );
    }
    let keys = Vec::from_iter(replay.finish()[0].keys.iter().map(|key| (key.key.clone(), key.denied)));
    assert_eq!(keys, [(Key::id("loud"), 79), (Key::id("quiet"), 0)]);
}

#[test]
fn a_fair_limit_that_cannot_work_is_an_error_that_names_the_fix() {
    for (rest, fix) in [
        ("rate = '9/s fixed-window'", "token bucket"),
        ("rate = '9/s'\nalgorithm = 'sliding-window'", "token bucket"),
        ("rate = '9/s leaky-bucket burst 3'", "token bucket"),
        ("rate = '9/month'", "token bucket"),
        ("rate = '9/s'\nkey = 'host'\noverrides = { 'a.example' = '9/month' }", "token bucket"),
        ("rate = '9/s'\nweights = { acme = 0 }", "1 to 100"),
        ("rate = '9/s'\nweights = { acme = 101 }", "1 to 100"),
        ("rate = '9/s'\nweights = { acme = 1.5 }", "whole number"),
        ("rate = '9/s'\nweights = { 'ac*' = 2 }", "one key's plain value"),
        ("rate = '9/s'\nlease = true", "leased"),
        ("rate = '9/s'\nblock_for = '1h'", "every tenant"),
        ("rate = '9/s'\nkey = 'id:x-tenant'", "only one tenant"),
    ] {
        says(Config::parse(&file(rest)), &["<rules>:", fix]);
    }
    says(Config::parse("[[limit]]\nname = 'a'\nrate = '9/s'\nweights = { a = 2 }"), &["add `fair_by`"]);
    says(
        Rules::builder().rule(Rule::new("a", Quota::per_day(1)).weight_fn(|_| 2)).build(),
        &["add `fair_by`"],
    );
    let quota = internal::limits(&rules("rate = '9/s'\nburst = 20")).next().unwrap().quota();
    assert_eq!(quota.to_string(), "9/s burst 20");
}

#[tokio::test]
async fn a_tenant_that_cannot_be_looked_up_still_draws_on_the_one_pool() {
    let failing = KeyBy::from_async_fn(|_| async { Err::<Option<Key>, _>("down") });
    let (bench, rule) = (Bench::new(), Rule::new("pool", Quota::per_hour(20)).fair_by(failing));
    assert_eq!(budget(&bench.app(rule.clone()), "/", &[]).await, 11);
    assert_eq!(bench.limiter.peek(rule.limit(), &Key::global()).await.unwrap().used(), 11);
    assert!(!bench.limiter.health().is_ok());
}

#[tokio::test]
async fn one_tenant_takes_at_most_half_of_the_places_for_waiters() {
    let limiter = tower_weir::Limiter::builder().max_waiters(6).in_memory();
    let app =
        super::echo().layer(tower_weir::RateLimitLayer::new(limiter, rules("rate = '1/h'\nmax_wait = '1d'")));
    assert_eq!(call(&app, "/", &["x-tenant: first"]).await.status, 200);
    let (mut waiting, mut refused) = (Vec::new(), Vec::new());
    for tenant in [&["x-tenant: a"]; 4].into_iter().chain([&["x-tenant: b"]; 3]) {
        let mut request = Box::pin(call(&app, "/", tenant));
        refused.push(tokio::time::timeout(ms(20), &mut request).await.is_ok());
        waiting.push(request);
    }
    assert_eq!(refused, [false, false, false, true, false, false, false]);
}
