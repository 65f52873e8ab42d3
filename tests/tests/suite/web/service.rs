use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Extension, Router, body::Body, extract::connect_info::MockConnectInfo, routing::get};
use futures_util::future::join_all;
use http::{Request, Response};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpListener;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_weir::{Allowed, Key, KeyBy, Limit, Limiter, PeerAddr, Quota, RateLimitLayer, Rule, ThrottleLayer};
use weir_tests::{
    Logs, PATIENCE, ms,
    web::{Reply, Site, admitted, call, request, serve},
};

use super::{Bench, echo, rule};

#[tokio::test]
async fn a_real_server_limits_a_real_client() {
    let bench = Bench::new();
    let hello = async |Extension(allowed): Extension<Allowed>| {
        format!("{:?} {:?}", allowed.remaining(), allowed.decided_by())
    };
    let site =
        Site::new(serve(Router::new().route("/", get(hello)).layer(bench.layer(rule("api", 100)))).await);
    assert_eq!(site.get("/").await.body, "Some(99) Redis");
    assert_eq!(admitted(&[site.clone(), Site::http2(site.address)], 300).await, 99);

    let denied = site.get("/").await;
    assert_eq!((denied.status, denied.header("content-type")), (429, "application/problem+json"));
    assert_eq!(denied.header("content-length"), denied.body.len().to_string());
    let expected = serde_json::json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Quota exceeded",
        "status": 429,
        "violated-policies": ["api"],
        "retry_after_ms": 60_000 + crate::limiter::START.next_multiple_of(938) - crate::limiter::START,
    });
    assert_eq!(denied.json(), expected);
    assert_eq!(bench.redis.keys(), ["rl:v1:{ip:127.0.0.1}:api:sw60000"]);
}

#[tokio::test]
async fn plain_hyper_with_a_layer_made_per_connection_has_one_budget() {
    let (bench, listener) = (Bench::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (layer, site) = (bench.layer(rule("api", 7)), Site::new(listener.local_addr().unwrap()));
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("hello"))));
            let service = Extension(PeerAddr::new(peer)).layer(layer.clone().layer(hello));
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
        }
    });
    assert_eq!(admitted(&[site], 60).await, 7);
}

#[tokio::test]
async fn over_a_concurrency_limit_the_polled_service_is_called_and_denials_free_their_permit() {
    let bench = Bench::new();
    for limiter in [bench.limiter.clone(), Limiter::in_memory()] {
        let calls = Arc::new(AtomicUsize::new(0));
        let inner = service_fn(|_: Request<()>| {
            calls.fetch_add(1, SeqCst);
            async { Ok::<_, Infallible>(Response::new(String::new())) }
        });
        let layer = RateLimitLayer::new(limiter, Rule::new("api", Quota::per_day(5)).key(KeyBy::global()));
        // Calling a `ConcurrencyLimit` that was not polled panics, and a kept permit hangs the next.
        let mut services = vec![ServiceBuilder::new().layer(layer).concurrency_limit(1).service(inner); 20];
        let all = join_all(
            services.iter_mut().map(async |service| service.ready().await?.call(Request::new(())).await),
        );
        let responses = tokio::time::timeout(PATIENCE, all).await.unwrap();
        assert_eq!(responses.iter().flatten().filter(|response| response.status() == 200).count(), 5);
        assert_eq!(calls.load(SeqCst), 5);
    }
}

#[tokio::test]
async fn the_inner_error_and_any_body_type_pass_through() {
    struct Odd;
    let layer = RateLimitLayer::new(Limiter::in_memory(), rule("api", 1).key(KeyBy::global()));
    let service = layer.layer(service_fn(async |_: Request<Odd>| Err::<Response<Odd>, _>("broken")));
    assert_eq!(service.clone().oneshot(Request::new(Odd)).await.err(), Some("broken"));
    assert_eq!(service.oneshot(Request::new(Odd)).await.unwrap().status(), 429);
}

#[test]
fn both_services_give_access_to_the_one_that_they_wrap() {
    let mut limited = RateLimitLayer::new(Limiter::in_memory(), rule("api", 1)).layer(1);
    *limited.get_mut() += 1;
    assert_eq!(*limited.get_ref(), 2);
    assert_eq!(limited.into_inner(), 2);

    let limit = Limit::new("partner", Quota::per_minute(1));
    let mut throttled = ThrottleLayer::new(Limiter::in_memory(), limit, Key::global()).layer(1);
    *throttled.get_mut() += 1;
    assert_eq!(*throttled.get_ref(), 2);
    assert_eq!(throttled.into_inner(), 2);
}

#[tokio::test]
async fn without_a_peer_the_answer_is_500_and_the_log_has_the_fix() {
    let (logs, app) = (Logs::capture(), super::in_memory(rule("api", 1)));
    let send = async |app: Router| Reply::read(app.oneshot(request("/", &[])).await.unwrap()).await.status;
    assert_eq!([send(app.clone()).await, send(app.clone()).await], [500, 500]);
    assert_eq!(logs.count("into_make_service_with_connect_info"), 1);
    let mocked = app.layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    assert_eq!([send(mocked.clone()).await, send(mocked).await], [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_releases_requests_evenly() {
    let app = super::in_memory(Rule::new("queue", Quota::per_second(2).leaky_bucket(3).unwrap()));
    let start = tokio::time::Instant::now();
    let times = join_all((0..4).map(async |_| (call(&app, "/", &[]).await.status, start.elapsed()))).await;
    assert_eq!(times, [(200, ms(0)), (200, ms(500)), (200, ms(1000)), (429, ms(0))]);
}

#[tokio::test]
async fn the_delay_is_outside_the_redis_deadline() {
    let bench = Bench::new();
    let limiter =
        Limiter::builder().clock(bench.clock.clone()).timeout(ms(400)).redis(bench.redis.url()).unwrap();
    crate::outages::is_exact(&limiter).await;
    let app = echo().layer(RateLimitLayer::new(
        limiter,
        Rule::new("queue", Quota::per_second(1).leaky_bucket(2).unwrap()),
    ));
    let start = std::time::Instant::now();
    let replies = join_all((0..2).map(|_| call(&app, "/", &[]))).await;
    assert!(start.elapsed() >= ms(1000));
    assert_eq!((replies[1].status, replies[1].header("ratelimit-remaining")), (200, "0"));
}

#[tokio::test]
async fn a_websocket_is_counted_once_and_passes_untouched() {
    let bench = Bench::new();
    let address = serve(
        Router::new().route("/", get(weir_tests::web::websocket_echo)).layer(bench.layer(rule("api", 1))),
    )
    .await;
    assert_eq!(weir_tests::web::chat(address, "/").await, Ok(()));
    assert_eq!(weir_tests::web::chat(address, "/").await, Err(429));
}

#[tokio::test]
async fn no_request_causes_a_panic() {
    let keys = [KeyBy::bearer(), KeyBy::query("k"), KeyBy::cookie("k"), KeyBy::route(), KeyBy::ip()];
    let builder = tower_weir::Rules::builder()
        .client_ip(tower_weir::ClientIp::behind(["0.0.0.0/0"]).unwrap().header(http::header::FORWARDED));
    let builder = (0..)
        .zip(keys)
        .fold(builder, |rules, (n, key)| rules.route("/{*rest}", rule(&n.to_string(), 9).key(key)));
    let app = super::in_memory(builder.exempt_paths(["/k/{x}.k"]).build().unwrap());
    let pieces: [&[u8]; 20] = [
        b"k",
        b"=",
        b"%",
        b"%ff",
        b"%2F",
        b"/",
        b"..",
        b";",
        b",",
        b"\"",
        b"\\",
        b" ",
        b"?",
        b"&",
        b"for=",
        b"[",
        b"::1",
        b"Bearer",
        b"\xc3\xa9",
        b"\xff",
    ];
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(5), std::collections::BTreeSet::new());
    for _ in 0..20_000 {
        let mut text =
            || Vec::from_iter((0..rng.usize(..8)).flat_map(|_| rng.choice(pieces).unwrap()).copied());
        let mut request = Request::builder().uri([b"/".to_vec(), text()].concat());
        for name in ["authorization", "cookie", "forwarded", "content-type"] {
            request = request.header(name, text());
        }
        if let Ok(request) = request.extension(PeerAddr::new(([192, 0, 2, 1], 1).into())).body(Body::empty())
        {
            seen.insert(app.clone().oneshot(request).await.unwrap().status().as_u16());
        }
    }
    assert!(seen.is_superset(&[200, 429].into()) && seen.is_subset(&[200, 400, 429].into()), "{seen:?}");
}

#[tokio::test]
async fn a_service_that_has_rejected_a_request_keeps_no_permit() {
    let inner =
        service_fn(|_: Request<Body>| std::future::ready(Ok::<_, Infallible>(Response::new(String::new()))));
    let layer =
        RateLimitLayer::new(Limiter::in_memory(), Rule::new("none", Quota::per_hour(0)).key(KeyBy::global()));
    let mut service = ServiceBuilder::new().layer(layer).concurrency_limit(1).service(inner);
    let response =
        tower::Service::call(service.ready().await.unwrap(), Request::new(Body::empty())).await.unwrap();
    assert_eq!(response.status(), 429);
    assert!(futures_util::FutureExt::now_or_never(service.clone().ready_oneshot()).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_sleeps_in_a_leaky_bucket_holds_no_permit() {
    let rule = Rule::new("queue", Quota::per_hour(1).leaky_bucket(5).unwrap()).key(KeyBy::query("client"));
    let inner =
        service_fn(|_: Request<Body>| std::future::ready(Ok::<_, Infallible>(Response::new(String::new()))));
    let layer = RateLimitLayer::new(Limiter::in_memory(), rule);
    let service = ServiceBuilder::new().layer(layer).concurrency_limit(1).service(inner);

    let start = tokio::time::Instant::now();
    let minutes_until_served = async |line| {
        assert_eq!(service.clone().oneshot(request(line, &[])).await.unwrap().status(), 200);
        start.elapsed().as_secs().div_ceil(60)
    };
    let lines = ["/?client=greedy", "/?client=greedy", "/?client=other"];
    assert_eq!(join_all(lines.map(minutes_until_served)).await, [0, 60, 0]);
}
