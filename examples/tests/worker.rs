//! Runs the worker as four processes that share one Redis.

#![allow(clippy::unwrap_used)]

use std::{
    process::Command,
    sync::{Arc, Mutex},
    time::Instant,
};

use axum::{Router, http::StatusCode};
use weir_tests::{Nginx, Process, Redis, ms, until, web::serve};

/// What the four print, once they have ended.
async fn four_workers(redis: &Redis, port: u16, calls: u32, rate: &str) -> String {
    let arguments = [&format!("http://127.0.0.1:{port}/"), &calls.to_string(), rate];
    let start = |()| {
        Process::spawn(
            Command::new(env!("CARGO_BIN_EXE_worker")).args(arguments).env("REDIS_URL", redis.url()),
        )
    };
    let mut workers = [(); 4].map(start);
    until("the workers end", async || workers.iter_mut().all(|worker| worker.exit_status().is_some())).await;
    workers.map(|worker| worker.output()).concat()
}

#[tokio::test]
async fn nginx_refuses_none_at_the_same_rate_and_some_at_a_higher_one() {
    for (rate, refuses) in [("10/s burst 2", false), ("200/s burst 2", true)] {
        let (redis, nginx) = (Redis::start(), Nginx::limiting(10, 8));
        let output = four_workers(&redis, nginx.port, 10, rate).await;
        let (passed, refused) = (output.matches("200 OK").count(), output.matches("429 Too Many").count());
        assert_eq!((passed + refused, refused > 0), (40, refuses), "{output}");
    }
}

#[tokio::test]
async fn all_four_stop_until_retry_after_has_passed() {
    let (redis, arrivals) = (Redis::start(), Arc::new(Mutex::new(Vec::new())));
    let seen = arrivals.clone();
    let api = async move || {
        let mut seen = seen.lock().unwrap();
        seen.push(Instant::now());
        (if seen.len() == 2 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, [("retry-after", "3")])
    };
    let output =
        four_workers(&redis, serve(Router::new().fallback(api)).await.port(), 2, "2/s burst 1").await;
    let arrivals = arrivals.lock().unwrap();
    assert_eq!(arrivals.len(), 8, "{output}");
    assert!(arrivals[2] - arrivals[1] >= ms(2999), "{arrivals:?}");
}
