use std::{collections::HashSet, convert::Infallible, sync::atomic::Ordering::SeqCst};

use axum::{Router, body::Body};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use weir_tests::{free_port, ms, web::Site};

use super::{Gateway, mirror};

fn described(reply: &str) -> Value {
    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[tokio::test]
async fn everything_but_hop_by_hop_headers_passes_unchanged() {
    let gateway = Gateway::start(mirror().await.0, "");
    let reply = gateway
        .raw(
            "PUT //a/../%2e%2E/B%2f;v=1?q=a+b&q=%20 HTTP/1.1\r\nHost: shop.example\r\nX-Two: 1\r\nX-Two: 2\r\n\
             Connection: close, X-Hop, x-forwarded-for\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nProxy-Authorization: x\r\n\
             TE: gzip\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\nhello",
        )
        .await;
    let mut seen = described(&reply);
    seen["peer"].take();
    let expected = json!({
        "line": "PUT //a/../%2e%2E/B%2f;v=1?q=a+b&q=%20", "body": "hello", "peer": null,
        "host": "shop.example", "x-two": "1 | 2", "content-length": "5",
        "x-forwarded-for": "127.0.0.1", "x-forwarded-proto": "http", "x-forwarded-host": "shop.example",
        "via": "1.1 weir",
    });
    assert_eq!(seen, expected);
    assert!(
        reply.contains("x-end: 1") && !reply.contains("x-hop") && !reply.contains("keep-alive"),
        "{reply}"
    );

    let chunked = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    assert_eq!(described(&gateway.raw(chunked).await)["body"], "hi");
}

#[tokio::test]
async fn forwarding_headers_are_extended_only_for_trusted_peers() {
    let upstream = mirror().await.0;
    let claims = [
        "x-forwarded-for: 192.0.2.1",
        "x-forwarded-for: 192.0.2.2",
        "x-forwarded-proto: https",
        "x-forwarded-host: claimed",
        "host: real",
    ];
    let cases = [
        ("10.0.0.0/8", ["127.0.0.1", "http", "real"]),
        ("127.0.0.1", ["192.0.2.1, 192.0.2.2, 127.0.0.1", "https", "claimed"]),
    ];
    for (trusted, expected) in cases {
        let gateway = Gateway::start(upstream, &format!("[client_ip]\ntrusted_proxies = '{trusted}'"));
        let seen = gateway.site.send("/", &claims, ()).await.json();
        assert_eq!(
            ["for", "proto", "host"].map(|name| seen[format!("x-forwarded-{name}")].clone()),
            expected
        );
    }
}

#[tokio::test]
async fn the_target_never_chooses_the_upstream() {
    let ((upstream, _), (other, reached)) = (mirror().await, mirror().await);
    let gateway = Gateway::start(upstream, "");
    let ask = async |line: String| {
        gateway.raw(&format!("{line} HTTP/1.1\r\nHost: {other}\r\nConnection: close\r\n\r\n")).await
    };
    let targets = [
        (format!("http://{other}/a?b"), "/a?b".to_owned()),
        (format!("http://{other}"), "/".into()),
        (format!("//{other}/a"), format!("//{other}/a")),
    ];
    for (target, path) in targets {
        assert_eq!(described(&ask(format!("GET {target}")).await)["line"], format!("GET {path}"));
    }
    for line in [format!("CONNECT {other}"), format!("GET {other}"), format!("GET @{other}/")] {
        assert!(ask(line.clone()).await.starts_with("HTTP/1.1 400"), "{line}");
    }
    assert_eq!(reached.load(SeqCst), 0);
}

#[tokio::test]
async fn http2_clients_are_served_over_pooled_connections() {
    let gateway = Gateway::start(mirror().await.0, "");
    let (site, mut peers) = (Site::http2(gateway.site.address), HashSet::new());
    for _ in 0..40 {
        let seen = site.send("POST /a?b", &["cookie: a=1", "cookie: b=2"], "hello").await.json();
        assert_eq!(
            [&seen["line"], &seen["cookie"], &seen["body"], &seen["host"]],
            ["POST /a?b", "a=1; b=2", "hello", &site.address.to_string()]
        );
        peers.insert(seen["peer"].to_string());
    }
    assert!(peers.len() < 10);
}

#[tokio::test]
async fn a_dead_upstream_is_502_and_a_silent_one_504() {
    let dead = Gateway::start(([127, 0, 0, 1], free_port()).into(), "");
    assert_eq!(dead.site.get("/?token=hunter2").await.json()["status"], 502);
    dead.logs("refused", 1).await;
    assert!(!dead.process.output().contains("hunter2"));

    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::start(silent.local_addr().unwrap(), "upstream_timeout = '200ms'");
    assert_eq!(gateway.site.get("/").await.status, 504);
    assert_eq!(gateway.site.send("POST /", &[], "hello").await.status, 504);
}

#[tokio::test]
async fn a_malformed_upload_is_not_blamed_on_the_upstream() {
    let gateway = Gateway::start(mirror().await.0, "");
    let reply = gateway.raw("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n").await;
    assert!(reply.starts_with("HTTP/1.1 400") && !gateway.process.output().contains("upstream"), "{reply}");
}

#[tokio::test]
async fn an_upload_that_outlasts_the_timeout_is_not_cut_off() {
    let gateway = Gateway::start(mirror().await.0, "upstream_timeout = '2s'");
    let drip = stream::iter(0..30).then(async |_| {
        tokio::time::sleep(ms(100)).await;
        Ok::<_, Infallible>("x")
    });
    assert_eq!(
        gateway.site.send("POST /", &[], Body::from_stream(drip)).await.json()["body"],
        "x".repeat(30)
    );
}

#[tokio::test]
async fn slow_and_oversized_heads_are_cut_off() {
    let (upstream, reached) = mirror().await;
    let gateway = Gateway::start(upstream, "");
    let head = |bytes| {
        format!("GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nX-Big: {}\r\n\r\n", "x".repeat(bytes))
    };
    let many = format!("GET / HTTP/1.1\r\nHost: a\r\n{}\r\n", "X-One: 1\r\n".repeat(100));
    assert!(gateway.raw(&many).await.starts_with("HTTP/1.1 431"));
    assert!(gateway.raw(&head(70_000)).await.starts_with("HTTP/1.1 431"));
    assert_eq!(
        Site::http2(gateway.site.address)
            .send("/", &[&format!("x-big: {}", "x".repeat(70_000))], ())
            .await
            .status,
        431
    );
    let slow =
        ["", "GET / HTTP/1.1\r\nHost: a", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"].map(|start| gateway.raw(start));
    futures_util::future::join_all(slow).await;
    assert_eq!(reached.load(SeqCst), 0);
    assert!(gateway.raw(&head(60_000)).await.starts_with("HTTP/1.1 200"));
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_gibibyte_passes_each_way_in_under_64_mib() {
    let gibibyte = || {
        Body::from_stream(
            stream::repeat(Ok::<_, Infallible>(bytes::Bytes::from(vec![7; 1 << 20]))).take(1024),
        )
    };
    let length = async |body: Body| {
        body.into_data_stream().fold(0, async |sum, chunk| sum + chunk.unwrap().len()).await
    };
    let upstream = Router::new()
        .fallback(async move |body: Body| ([("x-received", length(body).await.to_string())], gibibyte()));
    let gateway = Gateway::start(weir_tests::web::serve(upstream).await, "");

    let response = gateway.site.open("POST /", &[], gibibyte()).await;
    assert_eq!(response.headers()["x-received"], (1 << 30).to_string());
    assert_eq!(length(Body::new(response.into_body())).await, 1 << 30);
    assert!(weir_tests::peak_memory(gateway.process.id()).unwrap() < 64 << 20);
}

#[tokio::test]
async fn the_upstream_gets_no_claim_that_weir_has_not_believed() {
    let forged =
        ["forwarded", "x-real-ip", "true-client-ip", "x-client", "x-forwarded-port", "x-original-url"];
    let lookalikes = ["x_api_key", "x.api.key", "x_forwarded_for", "x_client", "x_http_method_override"];
    let headers = Vec::from_iter(
        [&forged[..], &lookalikes, &["x-api-key", "x_other"]]
            .concat()
            .iter()
            .map(|name| format!("{name}: 192.0.2.1")),
    );
    for (trusted, passes) in [("192.0.2.9", false), ("127.0.0.1", true)] {
        let rules = super::limit("9/h") + "key = 'header:x-api-key'\nmethods = 'GET'";
        let rest = format!("client_ip = {{ trusted_proxies = '{trusted}', header = 'x-client' }}{rules}");
        let gateway = Gateway::start(mirror().await.0, &rest);
        let seen =
            gateway.site.send("/", &Vec::from_iter(headers.iter().map(String::as_str)), ()).await.json();
        assert_eq!(forged.map(|name| seen.get(name).is_some()), [passes; 6]);
        assert_eq!(lookalikes.map(|name| seen.get(name).is_some()), [false; 5]);
        assert_eq!([&seen["x-api-key"], &seen["x_other"]], ["192.0.2.1"; 2]);
    }
}
