use axum::{Json, Router, body::Body, response::IntoResponse};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tower::ServiceExt;
use tower_weir::{
    FailurePolicy, HeaderStyle, Key, KeyBy, Limit, Limiter, MissingKey, Quota, RateLimitLayer, Rules,
};
use weir_tests::{
    patient,
    web::{Reply, call, request},
};

use super::{echo, rule};
use crate::outages::without_redis;

fn hooked(limiter: Limiter, rules: impl Into<Rules>) -> RateLimitLayer {
    RateLimitLayer::new(limiter, rules).on_rejected(|rejection, request| {
        (
            rejection.status(),
            Json(json!({ "path": request.uri.path(), "denied": rejection.denied().is_some() })),
        )
    })
}

#[tokio::test]
async fn the_hook_makes_every_response_of_the_layer() {
    let by_token = || rule("api", 0).key(KeyBy::bearer()).missing_key(MissingKey::Reject);
    let app = echo().layer(hooked(Limiter::in_memory(), by_token()));
    let closed =
        echo().layer(hooked(without_redis(patient().on_failure(FailurePolicy::Closed)), rule("api", 1)));
    let no_peer = echo().layer(hooked(Limiter::in_memory(), rule("api", 1)));
    let replies = [
        (call(&app, "/a", &["authorization: Bearer k"]).await, 429),
        (call(&app, "/a", &[]).await, 400),
        (call(&app, "/a", &["authorization: Bearer k", "authorization: Bearer l"]).await, 400),
        (call(&closed, "/a", &[]).await, 503),
        (Reply::read(no_peer.oneshot(request("/a", &[])).await.unwrap()).await, 500),
    ];
    for (reply, status) in &replies {
        assert_eq!(
            (reply.status, reply.json()),
            (*status, json!({ "path": "/a", "denied": matches!(status, 429 | 503) }))
        );
        assert_eq!(reply.header("content-type"), "application/json");
    }
    assert_eq!(replies[3].0.header("retry-after"), "1");
    let grpc = call(&app, "POST /a", &["content-type: application/grpc"]).await;
    assert_eq!((grpc.status, grpc.header("grpc-status")), (200, "3"));
}

#[tokio::test]
async fn it_renders_a_bare_denial_from_a_handler_with_the_request_that_led_to_it() {
    let limiter = Limiter::in_memory();
    let none = Limit::new("none", Quota::per_hour(1));
    limiter.check(&none, &Key::global()).await.unwrap();
    let denied = limiter.check(&none, &Key::global()).await.unwrap_err();
    let app = Router::new().fallback(async move || denied).layer(hooked(limiter, rule("api", 9)));
    let reply = call(&app, "/a", &[]).await;
    assert_eq!((reply.status, reply.json()), (429, json!({ "path": "/a", "denied": true })));
    assert_eq!([reply.header("retry-after"), reply.header("ratelimit-remaining")], ["3600", "0"]);
}

#[tokio::test]
async fn its_body_may_be_a_stream_and_it_may_fall_back_on_the_default() {
    let rules = Rules::builder().headers([HeaderStyle::Draft8]).rule(rule("api", 1)).build().unwrap();
    let layer = RateLimitLayer::new(Limiter::in_memory(), rules).on_rejected(|rejection, request| {
        if request.uri != "/stream" {
            return rejection.clone().into_response();
        }
        let slowly = stream::iter(["slow ", "down"]).then(async |word| {
            tokio::task::yield_now().await;
            Ok::<_, std::io::Error>(word)
        });
        (rejection.status(), Body::from_stream(slowly)).into_response()
    });
    let app = echo().layer(layer.clone());
    call(&app, "/", &[]).await;
    assert_eq!(call(&app, "/stream", &[]).await.body, "slow down");
    let reply = call(&app, "/", &[]).await;
    assert_eq!((reply.json()["status"].as_u64(), reply.header("ratelimit-remaining")), (Some(429), ""));

    let both = echo().layer(layer.on_denied(|_| http::Response::new("the narrower hook")));
    assert_eq!(call(&both, "/stream", &[]).await.body, "the narrower hook");
}
