use axum::{Router, body::Body, routing::get};
use http_body_util::BodyExt;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tower::ServiceExt;
use tower_weir::{HeaderStyle, Key, KeyBy, Quota, RateLimitLayer, Rule, Rules};
use weir_tests::{
    Redis, until,
    web::{Site, call, request, serve},
};

use super::{in_memory, rule};

fn streams() -> Rule {
    Rule::new("streams", Quota::concurrent(1)).key(KeyBy::global())
}

#[tokio::test]
async fn a_slot_is_held_until_the_body_ends_or_is_dropped() {
    let app = Router::new()
        .fallback(async || "hello")
        .layer(RateLimitLayer::new(tower_weir::Limiter::in_memory(), streams()));
    let mut first = app.clone().oneshot(request("/", &[])).await.unwrap();
    let denied = call(&app, "/", &[]).await;
    assert_eq!((denied.status, denied.header("retry-after")), (429, "1"));

    first.body_mut().frame().await.unwrap().unwrap();
    let second = app.clone().oneshot(request("/", &[])).await.unwrap();
    assert_eq!(second.status(), 200);
    drop(second);
    assert_eq!(call(&app, "/", &[]).await.status, 200);
}

#[tokio::test]
async fn the_headers_of_slots_claim_no_window() {
    let reply = async |style| {
        let rules = Rules::builder().headers([style]).rule(streams()).rule(rule("api", 9));
        call(&in_memory(rules.build().unwrap()), "/", &[]).await
    };
    let six = reply(HeaderStyle::Draft6).await;
    let values =
        ["limit", "remaining", "reset", "policy"].map(|name| six.header(&format!("ratelimit-{name}")));
    assert_eq!(values, ["9", "8", "60", "9;w=60"]);
    let alone = call(&in_memory(streams()), "/", &[]).await;
    assert_eq!(["remaining", "reset"].map(|name| alone.header(&format!("ratelimit-{name}"))), ["0", ""]);
    let eight = reply(HeaderStyle::Draft8).await;
    assert_eq!(eight.header("ratelimit"), r#""streams";r=0, "api";r=8;t=60"#);
    assert_eq!(eight.header("ratelimit-policy"), r#""streams";q=1;qu="concurrent-requests", "api";q=9;w=60"#);
}

#[tokio::test]
async fn a_client_that_hangs_up_and_a_handler_that_panics_free_their_slots() {
    let redis = Redis::start();
    let limit = streams().limit().clone().slot_timeout(weir_tests::ms(3_600_000)).unwrap();
    let app = Router::new()
        .route("/waits", get(std::future::pending::<()>))
        .route(
            "/streams",
            get(async || Body::from_stream(futures_util::stream::pending::<std::io::Result<String>>())),
        )
        .route("/panics", get(async || -> () { std::panic::resume_unwind(Box::new(())) }))
        .layer(RateLimitLayer::new(redis.limiter(), Rule::from(limit.clone()).key(KeyBy::global())));
    let (site, other) = (Site::new(serve(app).await), redis.limiter());
    let used = async || other.peek(&limit, &Key::global()).await.unwrap().used();

    for path in ["/waits", "/streams", "/panics"] {
        let (mut client, writes) = (TcpStream::connect(site.address).await.unwrap(), redis.calls("set"));
        client.write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes()).await.unwrap();
        until("the slot is taken", async || redis.calls("set") > writes).await;
        if path != "/panics" {
            assert_eq!(site.get("/waits").await.status, 429);
            drop(client);
        }
        until("the slot is free", async || used().await == 0).await;
    }
}

#[tokio::test]
async fn a_request_that_is_dropped_before_its_first_poll_is_charged_everywhere_or_nowhere() {
    let redis = Redis::start();
    let local = tower_weir::Limit::new("local", Quota::per_minute(1000)).per_instance();
    let (limiter, shared) =
        (redis.limiter(), Rule::new("shared", Quota::per_minute(1000)).key(KeyBy::global()));
    let limits = [local.clone(), shared.limit().clone()];
    let rules = Rules::builder().rule(Rule::from(local).key(KeyBy::global())).rule(shared).build().unwrap();
    let inner =
        tower::service_fn(async |_: http::Request<()>| Ok::<_, std::io::Error>(http::Response::new(())));
    let mut service = tower::Layer::layer(&RateLimitLayer::new(limiter.clone(), rules), inner);
    for _ in 0..100 {
        drop(tower::Service::call(service.ready().await.unwrap(), http::Request::new(())));
    }
    limiter.flush().await;
    for limit in limits {
        assert_eq!(limiter.peek(&limit, &Key::global()).await.unwrap().used(), 100, "{limit:?}");
    }
}
