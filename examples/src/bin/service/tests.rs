//! The service's own tests: no Redis, no sockets and no sleeping.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::connect_info::MockConnectInfo,
    http::{Request, Response},
};
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_weir::{Limiter, ManualClock};

fn service() -> (Router, ManualClock) {
    let clock = ManualClock::default();
    let limiter = Limiter::builder().clock(clock.clone()).in_memory();
    let app = super::app(limiter, &toml::from_str(include_str!("settings.toml")).unwrap());
    (app.layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 50_000)))), clock)
}

async fn send(app: &Router, method: &str, path: &str, token: &str, body: Value) -> Response<Value> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("authorization", format!("Bearer {token}"))
        .header("content-type", "application/json");
    let response = app.clone().oneshot(request.body(Body::from(body.to_string())).unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    Response::from_parts(head, serde_json::from_slice(&to_bytes(body, 1 << 16).await.unwrap()).unwrap())
}

async fn export(app: &Router, token: &str) -> Response<Value> {
    send(app, "POST", "/export", token, Value::Null).await
}

async fn log_in(app: &Router, password: &str) -> u16 {
    send(app, "POST", "/login", "", json!({ "name": "alice", "password": password })).await.status().as_u16()
}

#[tokio::test]
async fn a_third_export_waits_an_hour() {
    let (app, clock) = service();
    for remaining in ["1", "0"] {
        assert_eq!(export(&app, "alice-token").await.headers()["ratelimit-remaining"], remaining);
    }
    let third = export(&app, "alice-token").await;
    assert_eq!(third.status(), 429);
    assert_eq!([&third.headers()["retry-after"], &third.headers()["ratelimit-remaining"]], ["3600", "0"]);
    assert!(third.body()["error"].as_str().unwrap().contains("exports"));
    assert_eq!(export(&app, "bob-token").await.status(), 200);

    clock.advance(Duration::from_secs(3600));
    assert_eq!(export(&app, "alice-token").await.status(), 200);
}

#[tokio::test]
async fn guessing_tokens_is_limited_by_address_and_costs_users_nothing() {
    let (app, _) = service();
    for _ in 0..60 {
        assert_eq!(export(&app, "guess").await.body()["error"], "unknown token");
    }
    let refused = export(&app, "guess").await;
    assert!(refused.status() == 429 && refused.body()["error"].is_string());
    assert_eq!(export(&app, "alice-token").await.status(), 200);
}

#[tokio::test]
async fn a_right_password_forgives_the_wrong_ones() {
    let (app, clock) = service();
    for _ in 0..4 {
        assert_eq!(log_in(&app, "guess").await, 401);
    }
    assert_eq!(log_in(&app, "correct horse").await, 200);
    for _ in 0..5 {
        assert_eq!(log_in(&app, "guess").await, 401);
    }
    assert_eq!(log_in(&app, "correct horse").await, 429);

    clock.advance(Duration::from_secs(15 * 60));
    assert_eq!(log_in(&app, "correct horse").await, 200);
}

#[tokio::test]
async fn usage_shows_what_is_left() {
    let (app, clock) = service();
    export(&app, "alice-token").await;
    clock.advance(Duration::from_secs(20));
    let usage = send(&app, "GET", "/usage", "alice-token", Value::Null).await.into_body();
    assert_eq!(
        [&usage[0]["quota"], &usage[0]["remaining"], &usage[0]["reset_ms"]],
        [&json!("60/min"), &json!(58), &json!(40_000)]
    );
}
