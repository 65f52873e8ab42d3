use std::{convert::Infallible, future::ready};

use axum::body::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_weir::{Denied, Key, Limit, Limiter, Quota, ThrottleLayer};
use weir_tests::ms;

use crate::limiter::following_clock;

fn limiter() -> Limiter {
    Limiter::builder().clock(following_clock()).in_memory()
}

#[tokio::test(start_paused = true)]
async fn any_client_waits_without_holding_its_readiness() {
    let (inner, start) =
        (ConcurrencyLimit::new(service_fn(async |n: u32| Ok::<_, Infallible>(n + 1)), 1), Instant::now());
    let client = |per_minute| {
        ThrottleLayer::new(limiter(), Limit::new("a", Quota::per_minute(per_minute)), Key::global())
            .layer(inner.clone())
    };
    let throttled = client(1);
    assert_eq!(throttled.clone().oneshot(1).await.unwrap(), 2);
    let waiter = tokio::spawn(throttled.oneshot(2));
    sleep(ms(100)).await;
    timeout(ms(100), inner.clone().oneshot(0)).await.unwrap().unwrap();
    assert_eq!((waiter.await.unwrap().unwrap(), start.elapsed().as_secs()), (3, 60));
    assert!(client(0).oneshot(1).await.unwrap_err().is::<Denied>());
}

#[tokio::test(start_paused = true)]
async fn retry_after_blocks_its_host_up_to_the_cap_and_nonsense_does_no_harm() {
    let cases = [
        (429, "7", 7),
        (503, " 2.5 ", 2),
        (429, "Sun, 06 Nov 1994 08:49:57 GMT", 20),
        (429, "Sun, 06 Nov 1994 08:00:00 GMT", 0),
        (429, "Fri, 31 Dec 9999 23:59:59 GMT", 60),
        (429, &"9".repeat(400), 60),
        (429, "-5", 0),
        (429, "0", 0),
        (429, "", 0),
        (429, "1.2.3", 0),
        (429, "inf", 0),
        (429, "soon ☃", 0),
        (200, "7", 0),
    ];
    for (status, value, seconds) in cases {
        let response = Response::builder().status(status).header("date", "Sun, 06 Nov 1994 08:49:37 GMT");
        let response = response.header("retry-after", value.as_bytes()).body(()).unwrap();
        let headers = response.headers().clone();
        let api = service_fn(move |_: Request<()>| std::future::ready(Ok::<_, Infallible>(response.clone())));
        let layer = ThrottleLayer::per_host(limiter(), Limit::new("a", Quota::per_second(9)))
            .obey_retry_after(ms(60_000));
        let start = Instant::now();
        let get = async |url| {
            let response =
                layer.layer(api.clone()).oneshot(Request::get(url).body(()).unwrap()).await.unwrap();
            assert_eq!((response.status().as_u16(), response.headers()), (status, &headers));
            start.elapsed().as_secs()
        };
        let times = [
            get("http://a.example/").await,
            get("http://b.example/").await,
            get("https://A.example.:443/x").await,
        ];
        assert_eq!(times, [0, 0, seconds], "{value}");
    }
}

/// How many seconds a second call waits, after a first that is answered so and read to its end.
async fn pause_after(limit: Limit, status: u16, headers: &[&str], trailers: &[&str]) -> u64 {
    let map = |lines| weir_tests::web::request("/", lines).into_parts().0.headers;
    let (headers, trailers) = (map(headers), map(trailers));
    let api = service_fn(move |_: Request<()>| {
        let mut response =
            Response::new(Empty::<Bytes>::new().with_trailers(ready(Some(Ok(trailers.clone())))));
        (*response.status_mut(), *response.headers_mut()) = (status.try_into().unwrap(), headers.clone());
        ready(Ok::<_, Infallible>(response))
    });
    let client = ThrottleLayer::new(limiter(), limit, Key::global()).obey_retry_after(ms(600_000)).layer(api);
    let start = Instant::now();
    for _ in 0..2 {
        client.clone().oneshot(Request::new(())).await.unwrap().into_body().collect().await.unwrap();
    }
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn the_other_ways_to_ask_for_a_pause_are_obeyed() {
    const DATE: &str = "date: Fri, 10 Oct 2025 11:55:00 GMT";
    let (limit, pushback) =
        (Limit::new("a", Quota::per_second(9)), ["grpc-status: 8", "grpc-retry-pushback-ms: 7000"]);
    let cases: [(u16, &[&str], u64); 24] = [
        (200, &pushback, 7),
        (200, &["grpc-status: 8", "grpc-retry-pushback-ms: -1"], 0),
        (200, &["grpc-status: 0", "grpc-retry-pushback-ms: 7000"], 0),
        (403, &["retry-after: 7"], 7),
        (302, &["retry-after: 7"], 0),
        (429, &["retry-after-ms: 7100.5", "retry-after: 20"], 7),
        (403, &[DATE, "x-ratelimit-remaining: 0", "x-ratelimit-reset: 1760097330"], 30),
        (200, &[DATE, "x-ratelimit-remaining: 0", "x-ratelimit-reset: 1760097330000"], 30),
        (200, &[DATE, "x-ratelimit-remaining: 0", "x-ratelimit-reset: 1760097200"], 0),
        (200, &[DATE, "x-ratelimit-remaining: 1", "x-ratelimit-reset: 1760097330"], 0),
        (200, &["ratelimit-remaining: 0", "ratelimit-reset: 12"], 12),
        (200, &["ratelimit-remaining: 0", "ratelimit-reset: 18446744073709551615s 1000000000ns"], 0),
        (429, &["x-ratelimit-remaining-tokens: 0", "x-ratelimit-reset-tokens: 1m6.5s"], 66),
        (429, &["x-ratelimit-remaining-requests: 0", "x-ratelimit-reset-requests: 6h"], 600),
        (
            200,
            &[
                "x-ratelimit-limit-requests: 60",
                "x-ratelimit-remaining-requests: 0",
                "x-ratelimit-reset-requests: 6m",
            ],
            6,
        ),
        (200, &[r#"ratelimit: "day";r=9;t=500, "api";r=0;t=55"#], 55),
        (200, &[r#"ratelimit: "api";a=0;w=55"#], 55),
        (200, &[r#"ratelimit: "api";r=1;t=55"#], 0),
        (200, &["ratelimit: limit=9, remaining=0, reset=55"], 55),
        (
            200,
            &[
                DATE,
                "anthropic-ratelimit-requests-remaining: 0",
                "anthropic-ratelimit-requests-reset: 2025-10-10T11:55:30Z",
            ],
            30,
        ),
        (
            200,
            &[
                DATE,
                "anthropic-ratelimit-output-tokens-limit: 10000",
                "anthropic-ratelimit-output-tokens-remaining: 0",
                "anthropic-ratelimit-output-tokens-reset: 2025-10-10T11:56:00Z",
            ],
            6,
        ),
        (400, &["x-amz-retry-after: 7000"], 7),
        (200, &["x-amz-retry-after: 7000"], 0),
        (529, &["retry-after: 7"], 7),
    ];
    for (status, headers, seconds) in cases {
        assert_eq!(pause_after(limit.clone(), status, headers, &[]).await, seconds, "{headers:?}");
    }
    for limit in [limit.with_quota(Quota::unlimited()), limit.leased().unwrap()] {
        assert_eq!(pause_after(limit, 200, &[], &pushback).await, 7);
    }
}

#[tokio::test(start_paused = true)]
async fn an_http_call_holds_its_slot_until_its_body_ends() {
    let api = service_fn(|_: Request<()>| ready(Ok::<_, Infallible>(Response::new("streamed".to_owned()))));
    let client = ThrottleLayer::new(limiter(), Limit::new("a", Quota::concurrent(1)), Key::global())
        .for_http()
        .layer(api);
    let call = || timeout(ms(1000), client.clone().oneshot(Request::new(())));
    let mut body = call().await.unwrap().unwrap().into_body();
    assert!(call().await.is_err());
    (&mut body).collect().await.unwrap();
    assert!(call().await.is_ok());

    let head = || timeout(ms(1000), client.clone().oneshot(Request::head("/").body(()).unwrap()));
    let _unread = head().await.unwrap();
    assert!(head().await.is_ok());
}
