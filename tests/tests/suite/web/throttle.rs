use std::convert::Infallible;

use http::{Request, Response};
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
