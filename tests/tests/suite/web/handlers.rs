//! Limits that a handler checks itself, beside those of a layer.

use axum::{
    Json, Router,
    response::{IntoResponse, Response},
};
use serde_json::json;
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::{Allowed, Denied, HeaderStyle, Key, Limit, Limiter, PeerAddr, Quota, RateLimitLayer, Rules};
use weir_tests::web::{Reply, call, request};

use super::rule;
use crate::limiter::clock;

fn limiter() -> Limiter {
    Limiter::builder().clock(clock()).in_memory()
}

async fn check(limiter: &Limiter, name: &str, limit: u32) -> Result<Allowed, Denied> {
    limiter
        .check(&Limit::new(name, Quota::new(limit.into(), weir_tests::ms(600_000)).unwrap()), &Key::global())
        .await
}

fn answer(decision: Result<Allowed, Denied>) -> Response {
    match decision {
        Ok(allowed) => (allowed, Json(json!("done"))).into_response(),
        Err(denied) => (denied.status(), denied, Json(json!("mine"))).into_response(),
    }
}

/// A handler with a limit of its own for ten minutes.
fn handler(limit: u32) -> Router {
    let limiter = limiter();
    Router::new().fallback(async move || answer(check(&limiter, "inner", limit).await))
}

fn layer(style: HeaderStyle, per_minute: u32) -> RateLimitLayer {
    RateLimitLayer::new(
        limiter(),
        Rules::builder().headers([style]).rule(rule("outer", per_minute)).build().unwrap(),
    )
}

fn quota_headers(reply: &Reply) -> String {
    let names = reply
        .headers
        .keys()
        .map(|name| name.as_str())
        .filter(|name| name.contains("ratelimit") || *name == "retry-after");
    let mut lines = Vec::from_iter(names.map(|name| format!("{name}: {}", reply.header(name))));
    lines.sort();
    lines.join(" | ")
}

const DENIED: &str = "ratelimit-limit: 1 | ratelimit-policy: 1;w=600 | ratelimit-remaining: 0 | ratelimit-reset: 600 | retry-after: 600";

#[tokio::test]
async fn without_a_layer_the_applications_own_error_gets_the_default_headers() {
    let app = handler(1);
    assert_eq!(call(&app, "/", &[]).await.header("ratelimit-remaining"), "0");
    let reply = call(&app, "/", &[]).await;
    assert_eq!((reply.status, &*reply.body, &*quota_headers(&reply)), (429, "\"mine\"", DENIED));
}

#[tokio::test]
async fn under_a_layer_there_is_one_set_of_headers_in_its_style() {
    let cases = [
        (HeaderStyle::Draft6, DENIED.replace("1;w=600", "50;w=60, 1;w=600")),
        (
            HeaderStyle::Draft8,
            r#"ratelimit-policy: "outer";q=50;w=60, "inner";q=1;w=600 | ratelimit: "outer";r=48;t=60, "inner";r=0;t=600 | retry-after: 600"#.to_owned(),
        ),
        (
            HeaderStyle::XRateLimit,
            "retry-after: 600 | x-ratelimit-limit: 1 | x-ratelimit-remaining: 0 | x-ratelimit-reset: 1790035800".to_owned(),
        ),
        (HeaderStyle::None, "retry-after: 600".to_owned()),
    ];
    for (style, expected) in cases {
        let app = handler(1).layer(layer(style, 50).on_rejected(|_, _| "the layer's"));
        call(&app, "/", &[]).await;
        let reply = call(&app, "/", &[]).await;
        assert_eq!((reply.status, &*reply.body, quota_headers(&reply)), (429, "\"mine\"", expected));
    }
}

#[tokio::test]
async fn the_headers_describe_the_limit_that_is_closest_to_its_end() {
    for (inner, outer, limit) in [(3, 50, "3"), (50, 3, "3")] {
        let reply = call(&handler(inner).layer(layer(HeaderStyle::Draft6, outer)), "/", &[]).await;
        assert_eq!([reply.header("ratelimit-limit"), reply.header("ratelimit-remaining")], [limit, "2"]);
    }
}

#[tokio::test]
async fn several_decisions_and_an_upstreams_headers_make_one_set() {
    let app = Router::new().fallback(async |axum::Extension(layers): axum::Extension<Allowed>| {
        let (one, other) =
            (check(&limiter(), "one", 9).await.unwrap(), check(&limiter(), "other", 5).await.unwrap());
        let upstream =
            [("ratelimit-limit", "7"), ("ratelimit-remaining", "1"), ("ratelimit-policy", "7;w=1")];
        (one, other, layers, (upstream, "done"))
    });
    let reply = call(&app.layer(layer(HeaderStyle::Draft6, 50)), "/", &[]).await;
    assert_eq!(reply.header("ratelimit-policy"), "50;w=60, 9;w=600, 5;w=600, 7;w=1");
    assert_eq!(reply.header("ratelimit-remaining"), "1");
}

#[tokio::test]
async fn a_plain_tower_service_gets_the_same_headers() {
    let limiter = &limiter();
    let plain = service_fn(async |_| {
        let mut response = http::Response::new(String::new());
        match check(limiter, "inner", 1).await {
            Ok(allowed) => allowed.add_to(&mut response),
            Err(denied) => {
                *response.status_mut() = denied.status();
                denied.add_to(&mut response);
            }
        }
        Ok::<_, std::convert::Infallible>(response.map(http_body_util::Full::<bytes::Bytes>::from))
    });
    let (plain, in_axum) =
        (layer(HeaderStyle::Draft8, 50).layer(plain), handler(1).layer(layer(HeaderStyle::Draft8, 50)));
    for _ in 0..2 {
        let mut request = request("/", &[]);
        request.extensions_mut().insert(PeerAddr::new(([192, 0, 2, 1], 1).into()));
        let reply = Reply::read(plain.clone().oneshot(request).await.unwrap()).await;
        assert_eq!(quota_headers(&reply), quota_headers(&call(&in_axum, "/", &[]).await));
    }
}

#[tokio::test]
async fn a_tonic_handler_gets_them_too() {
    let limiter = limiter();
    let mut response = tonic::Response::new(());
    check(&limiter, "inner", 1).await.unwrap().add_to(&mut response);
    assert_eq!(response.metadata().get("ratelimit-remaining").unwrap(), "0");
    let denied = check(&limiter, "inner", 1).await.unwrap_err();
    assert_eq!(tonic::Status::from(denied.clone()).metadata().get("ratelimit-reset").unwrap(), "600");

    let method =
        Router::new().fallback(async move || tonic::Status::from(denied).into_http::<axum::body::Body>());
    let reply =
        call(&method.layer(layer(HeaderStyle::Draft8, 50)), "POST /", &["content-type: application/grpc"])
            .await;
    assert_eq!(reply.header("ratelimit"), r#""outer";r=49;t=60, "inner";r=0;t=600"#);
    assert_eq!([reply.header("ratelimit-remaining"), reply.header("grpc-status")], ["", "8"]);
}
