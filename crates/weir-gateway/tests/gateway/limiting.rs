use std::{process::Command, sync::atomic::Ordering::SeqCst};

use weir_tests::{
    Process, Redis, free_port,
    web::{Site, admitted},
};

use super::{Gateway, limit, mirror, weir};

#[tokio::test]
async fn three_gateways_on_one_redis_admit_exactly_the_limit() {
    let (redis, (upstream, reached)) = (Redis::start(), mirror().await);
    let rest = format!("[store]\nurl = '{}'\ntimeout = '30s'{}", redis.url(), limit("250/day"));
    let gateways = [(); 3].map(|()| Gateway::start(upstream, &rest));
    assert_eq!(admitted(&gateways.each_ref().map(|gateway| gateway.site.clone()), 900).await, 250);
    assert_eq!(reached.load(SeqCst), 250, "a denied request never reaches the upstream");
}

#[tokio::test(flavor = "multi_thread")]
async fn curl_waits_out_a_429() {
    let gateway = Gateway::start(mirror().await.0, &limit("1/4s"));
    let url = format!("http://{}/", gateway.site.address);
    let curl =
        Command::new("curl").args(["--noproxy", "*", "--fail", "--retry", "1", &url, &url]).output().unwrap();
    assert!(curl.status.success() && String::from_utf8_lossy(&curl.stderr).contains("429"), "{curl:?}");
    assert_eq!(String::from_utf8_lossy(&curl.stdout).matches("GET /").count(), 2);
}

#[tokio::test]
async fn the_key_that_is_counted_is_the_one_that_the_upstream_gets() {
    let upstream = mirror().await.0;
    let keyed = |key| {
        Gateway::start(upstream, &format!("{}key = 'header:{key}'\nmissing_key = 'reject'", limit("1/day")))
    };
    assert_eq!(
        keyed("x-api-key").site.send("/", &["x-api-key: made-up", "connection: x-api-key"], ()).await.status,
        400
    );
    let by_host = keyed("host");
    for (host, status) in [("one", "200"), ("two", "429")] {
        let reply = by_host
            .raw(&format!("GET http://real/ HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"))
            .await;
        assert_eq!(&reply[9..12], status);
    }
}

#[tokio::test]
async fn the_demo_needs_no_file_and_no_redis() {
    let mut demo = Process::spawn(weir().args(["--listen", "127.0.0.1:0"]));
    assert_eq!(admitted(&[Site::new(demo.address_after("curl -i"))], 15).await, 10);
}

#[tokio::test]
async fn the_admin_listener_is_apart_and_does_not_depend_on_redis() {
    let upstream = mirror().await.0;
    let rest = format!(
        "admin = '127.0.0.1:0'\n[store]\nurl = 'redis://127.0.0.1:{}'\ntimeout = '30s'\non_failure = 'open'{}",
        free_port(),
        limit("1/day")
    );
    let mut gateway = Gateway::start(upstream, &rest);
    let admin = Site::new(gateway.process.address_after("/metrics"));
    for path in ["/metrics", "/healthz", "/metrics"] {
        assert_eq!(gateway.site.get(path).await.json()["line"], format!("GET {path}"));
    }
    assert_eq!([admin.get("/healthz").await.status, admin.get("/").await.status], [200, 404]);
    assert!(
        admin
            .get("/metrics")
            .await
            .body
            .contains(r#"weir_decisions_total{limit="api",mode="enforce",outcome="failed_open"} 3"#)
    );
    assert!(!Gateway::start(upstream, "").process.output().contains("/metrics"));
}

#[tokio::test]
async fn json_logs_hold_no_secret_at_any_level() {
    let (redis, upstream) = (Redis::with("requirepass hunter2"), mirror().await.0);
    let rest = format!(
        "[store]\nurl = 'redis://:hunter2@127.0.0.1:{}'\ntimeout = '30s'{}key = 'bearer'",
        redis.port,
        limit("1/day")
    );
    let gateway = Gateway::launch(&super::file(upstream, &rest), |command| {
        command.args(["--log-format", "json"]).env("RUST_LOG", "trace");
    });
    let send = async |token| {
        gateway.site.send("/?key=hunter2", &[&format!("authorization: Bearer {token}")], ()).await.status
    };
    assert_eq!([send("hunter2").await, send("hunter2").await], [200, 429]);
    assert_eq!(
        Site::http2(gateway.site.address)
            .send("/?key=hunter2", &["authorization: Bearer hunter2"], ())
            .await
            .status,
        429
    );
    drop(redis);
    for status in [200, 429, 429, 429] {
        assert_eq!(send("hunter2-too").await, status);
    }
    gateway.logs("Redis is unavailable", 1).await;
    let log = gateway.process.output();
    assert!(log.contains("request denied") && !log.contains("hunter2"), "{log}");
    for line in log.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string());
    }
}
