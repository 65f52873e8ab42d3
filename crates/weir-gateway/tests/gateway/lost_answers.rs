//! The ways in which a proxy can lose an answer that a client should have had.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, body::Bytes, routing::get};
use futures_util::{StreamExt, future::join_all, stream};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
};
use weir_tests::{
    Nginx, PATIENCE, until,
    web::{Site, serve},
};

use super::{Gateway, file, limit, mirror};

#[tokio::test(flavor = "multi_thread")]
async fn a_denied_upload_gets_its_429_though_the_client_writes_before_it_reads() {
    let gateway = Gateway::start(mirror().await.0, &limit("0/day"));
    let nginx = Nginx::start(
        "1",
        "client_max_body_size 8m;",
        &format!("proxy_pass http://{};", gateway.site.address),
    );
    let upload =
        format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5000000\r\n\r\n{}", "x".repeat(5_000_000));
    for address in [gateway.site.address, ([127, 0, 0, 1], nginx.port).into()].repeat(5) {
        let (mut stream, mut status) = (TcpStream::connect(address).await.unwrap(), [0; 12]);
        stream.write_all(upload.as_bytes()).await.unwrap();
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 429");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endless_denied_upload_is_cut_off() {
    let gateway = Gateway::start(mirror().await.0, &limit("0/day"));
    let mut stream = TcpStream::connect(gateway.site.address).await.unwrap();
    stream.write_all(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000000\r\n\r\n").await.unwrap();
    assert!(tokio::io::copy(&mut tokio::io::repeat(0).take(256 << 20), &mut stream).await.is_err());
}

/// An upstream that answers the first request on a connection, and hangs up when a second has come.
async fn hangs_up_on_reuse() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut stream, mut text) = (BufReader::new(stream), String::new());
                while !text.ends_with(if text.starts_with("GET") { "\r\n\r\n" } else { "end\n" }) {
                    assert_ne!(stream.read_line(&mut text).await?, 0);
                }
                stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await?;
                stream.read_line(&mut text).await
            });
        }
    });
    address
}

#[tokio::test]
async fn only_an_idempotent_request_goes_again_when_an_idle_connection_closes_under_it() {
    let gateway = Gateway::start(hangs_up_on_reuse().await, "");
    for _ in 0..10 {
        assert_eq!(gateway.site.get("/").await.status, 200);
        assert_eq!(gateway.site.send("PUT /", &[], "end\n").await.status, 200);
    }
    let post = async || gateway.site.send("POST /", &[], "end\n").await.status;
    until("a POST has met a closing connection", async || post().await == 502).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_grpc_call_is_lost_or_run_twice_when_the_upstream_retires_its_connections() {
    let (listener, calls) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, counted) = (listener.local_addr().unwrap(), calls.clone());
    let upstream = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (is_due, counted) = (Arc::new(Notify::new()), counted.clone());
            let retire = is_due.clone();
            let app = Router::new().fallback(async move |body: Bytes| {
                if counted.fetch_add(1, SeqCst) % 50 == 49 {
                    retire.notify_one();
                }
                body
            });
            tokio::spawn(async move {
                let builder = auto::Builder::new(TokioExecutor::new());
                let mut connection = std::pin::pin!(
                    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(app))
                );
                tokio::select! {
                    _ = &mut connection => return,
                    () = is_due.notified() => connection.as_mut().graceful_shutdown(),
                }
                let _ = connection.await;
            });
        }
    });
    let gateway = Gateway::start(address, "");
    let site = Site::http2(gateway.site.address);
    let call = async |n: usize| {
        let reply = site.send("POST /a.B/C", &["content-type: application/grpc"], n.to_string()).await;
        assert_eq!(reply.body, n.to_string(), "{reply:?}");
    };
    stream::iter(0..2000).for_each_concurrent(16, call).await;
    assert_eq!(calls.load(SeqCst), 2000);
    upstream.abort();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_that_was_sent_before_sigterm_is_answered() {
    let gateway = Gateway::start(mirror().await.0, "");
    // While the process stands still, the connections wait in the kernel's queue.
    gateway.process.signal("STOP");
    let mut streams = Vec::new();
    for _ in 0..100 {
        let mut stream = TcpStream::connect(gateway.site.address).await.unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
        streams.push(stream);
    }
    gateway.process.signal("TERM");
    gateway.process.signal("CONT");
    for mut stream in streams {
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply:?}");
    }
}

#[tokio::test]
async fn readyz_fails_first_and_the_listener_stays_open_for_the_delay() {
    let mut gateway = Gateway::launch(&file(mirror().await.0, "admin = '127.0.0.1:0'"), |command| {
        command.args(["--drain-delay", "1h"]);
    });
    let admin = Site::new(gateway.process.address_after("serving /metrics"));
    until("it is ready", async || admin.get("/readyz").await.status == 200).await;
    gateway.process.signal("TERM");
    until("it is not ready", async || admin.get("/readyz").await.status == 503).await;
    assert_eq!([admin.get("/healthz").await.status, gateway.site.get("/").await.status], [200, 200]);
}

/// One request for /slow passes at once, and the next waits for this long.
fn queue(wait: &str) -> String {
    format!("{}paths = '/slow'\nalgorithm = 'leaky-bucket'\nburst = 100", limit(&format!("1/{wait}")))
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_that_wait_hold_up_no_other_request_on_their_http2_connection() {
    let gateway = Gateway::start(mirror().await.0, &queue("h"));
    let site = Site::http2(gateway.site.address);
    site.get("/slow").await;
    let waiting = join_all((0..8).map(|_| site.send("POST /slow", &[], "x".repeat(2 << 20))));
    let others = async {
        for _ in 0..20 {
            assert_eq!(site.send("POST /", &[], "x".repeat(500_000)).await.status, 200);
        }
    };
    tokio::select! {
        biased;
        replies = waiting => panic!("they did not wait: {replies:?}"),
        served = tokio::time::timeout(PATIENCE, others) => served.unwrap(),
    }
}

#[tokio::test]
async fn a_waiting_client_that_hangs_up_is_noticed_and_nothing_is_forwarded() {
    let (upstream, reached) = mirror().await;
    let redis = weir_tests::Redis::start();
    let store = format!("\n[store]\nurl = '{}'\ntimeout = '30s'", redis.url());
    let gateway = Gateway::start(upstream, &(queue("h") + &store));
    gateway.site.get("/slow").await;
    for sent in [20_000, 12_000] {
        let mut stream = TcpStream::connect(gateway.site.address).await.unwrap();
        let request =
            format!("POST /slow HTTP/1.1\r\nHost: a\r\nContent-Length: 20000\r\n\r\n{}", "x".repeat(sent));
        // Each decision reads Redis's clock.
        let decisions = redis.calls("time");
        stream.write_all(request.as_bytes()).await.unwrap();
        weir_tests::until("it waits for its turn", async || redis.calls("time") > decisions).await;
        stream.shutdown().await.unwrap();
        let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut Vec::new())).await.unwrap();
    }
    assert_eq!(reached.load(SeqCst), 1);
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it_only_when_it_is_admitted() {
    let upstream = serve(Router::new().route("/", get(()).post(async |body: Bytes| body))).await;
    let gateway = Gateway::start(upstream, &limit("1/day"));
    let head = "POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
    let (mut stream, mut status, mut rest) =
        (TcpStream::connect(gateway.site.address).await.unwrap(), [0; 12], String::new());
    stream.write_all(head.as_bytes()).await.unwrap();
    stream.read_exact(&mut status).await.unwrap();
    stream.write_all(b"hi").await.unwrap();
    stream.read_to_string(&mut rest).await.unwrap();
    assert!(&status == b"HTTP/1.1 100" && rest.ends_with("\r\n\r\nhi"), "{rest}");
    assert!(gateway.raw(head).await.starts_with("HTTP/1.1 429"));
}
