//! Quota headers that clients would misread.

use axum::{Router, http::StatusCode, response::AppendHeaders};
use tower_weir::{Algorithm, HeaderStyle, Limiter, Quota, RateLimitLayer, Rule, Rules};
use weir_tests::{
    Redis,
    web::{Reply, call},
};

use super::rule;
use crate::limiter::clock;

/// The response to one request, from a service that gives this status and these headers.
async fn reply(style: HeaderStyle, rules: Vec<Rule>, status: u16, theirs: &'static [(&str, &str)]) -> Reply {
    let mut builder = Rules::builder().headers([style]);
    for rule in rules {
        builder = builder.rule(rule);
    }
    let layer = RateLimitLayer::new(Limiter::builder().clock(clock()).in_memory(), builder.build().unwrap());
    let upstream = async move || (StatusCode::from_u16(status).unwrap(), AppendHeaders(theirs.to_vec()));
    call(&Router::new().fallback(upstream).layer(layer), "/", &[]).await
}

#[tokio::test]
async fn a_cost_that_can_never_fit_gets_no_header_that_invites_a_retry() {
    for style in [HeaderStyle::Draft6, HeaderStyle::Draft8, HeaderStyle::Draft12, HeaderStyle::XRateLimit] {
        let reply = reply(style, vec![rule("api", 100).cost_fn(|_| 101), rule("other", 5)], 200, &[]).await;
        let names = Vec::from_iter(reply.headers.keys().map(|name| name.as_str()));
        assert_eq!(reply.status, 429);
        assert!(
            names.iter().all(|name| name.starts_with("content-") || *name == "ratelimit-policy"),
            "{names:?}"
        );
    }
}

#[tokio::test]
async fn only_fields_of_the_same_form_are_merged() {
    let draft_7 = &[("ratelimit", "limit=10, remaining=9, reset=5"), ("ratelimit-policy", "10;w=5")];
    let reply = reply(HeaderStyle::Draft8, vec![rule("api", 50)], 200, draft_7).await;
    assert_eq!(reply.header("ratelimit"), r#""api";r=49;t=60"#);
    assert_eq!(reply.header("ratelimit-policy"), r#""api";q=50;w=60"#);
}

#[tokio::test]
async fn a_name_is_listed_once_for_the_stricter_limit() {
    let theirs =
        &[("ratelimit", r#""API";a=7;w=9, "other";a=1;w=1"#), ("ratelimit-policy", r#""API";q=8;w=9"#)];
    let looser = reply(HeaderStyle::Draft12, vec![rule("api", 60)], 200, theirs).await;
    assert_eq!([looser.header("ratelimit"), looser.header("ratelimit-policy")], [theirs[0].1, theirs[1].1]);
    let stricter = reply(HeaderStyle::Draft12, vec![rule("api", 2)], 200, theirs).await;
    assert_eq!(stricter.header("ratelimit"), r#""api";a=1;w=60, "other";a=1;w=1"#);
    assert_eq!(stricter.header("ratelimit-policy"), r#""api";q=2;w=60"#);
}

#[tokio::test]
async fn draft_12_never_invites_more_than_the_rate_and_is_silent_on_redirects() {
    let bucket = || vec![Rule::new("api", Quota::per_hour(5000).token_bucket(5000).unwrap())];
    assert_eq!(
        reply(HeaderStyle::Draft12, bucket(), 200, &[]).await.header("ratelimit"),
        r#""api";a=4999;w=3600"#
    );
    assert_eq!(reply(HeaderStyle::Draft12, bucket(), 302, &[]).await.header("ratelimit"), "");
    assert_eq!(
        reply(HeaderStyle::Draft8, bucket(), 302, &[]).await.header("ratelimit"),
        r#""api";r=4999;t=1"#
    );
}

#[tokio::test]
async fn draft_6_lists_each_quota_once() {
    let rules = vec![rule("minute", 100), Rule::new("day", Quota::per_day(100)), rule("wide", 500)];
    let reply = reply(HeaderStyle::Draft6, rules, 200, &[("ratelimit-policy", "500;w=1, 7;w=1")]).await;
    assert_eq!(reply.header("ratelimit-policy"), "100;w=86400, 500;w=60, 7;w=1");
}

#[tokio::test]
async fn a_fixed_day_resets_at_midnight_every_time() {
    let redis = Redis::start();
    for limiter in [redis.limiter(), Limiter::in_memory()] {
        let daily = Rule::new("daily", Quota::per_day(150).with_algorithm(Algorithm::FixedWindow).unwrap());
        let rules = Rules::builder().headers([HeaderStyle::XRateLimit]).rule(daily).build().unwrap();
        let app = super::echo().layer(RateLimitLayer::new(limiter, rules));
        for _ in 0..300 {
            assert_eq!(
                call(&app, "/", &[]).await.header("x-ratelimit-reset").parse::<u64>().unwrap() % 86_400,
                0
            );
        }
    }
}
