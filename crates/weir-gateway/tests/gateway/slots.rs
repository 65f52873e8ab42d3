use axum::{Router, body::Body, routing::get};
use futures_util::stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weir_tests::{
    Redis, until,
    web::{serve, websocket_echo},
};

use super::{Gateway, limit};

async fn two_gateways(redis: &Redis, slot_timeout: &str) -> [Gateway; 2] {
    let upstream = Router::new()
        .route("/", get(async || "hello"))
        .route("/stream", get(async || Body::from_stream(stream::pending::<std::io::Result<String>>())))
        .route("/chat", get(websocket_echo));
    let (upstream, store) =
        (serve(upstream).await, format!("[store]\nurl = '{}'\ntimeout = '30s'", redis.url()));
    [(); 2].map(|()| {
        Gateway::start(upstream, &format!("{store}{}slot_timeout = '{slot_timeout}'", limit("1 concurrent")))
    })
}

#[tokio::test]
async fn a_stream_outlives_several_renewals_and_a_killed_instance_loses_its_slot() {
    let redis = Redis::start();
    let [mut holder, other] = two_gateways(&redis, "3s").await;
    let _stream = holder.site.open("/stream", &[], ()).await;
    until("the slot has been renewed three times", async || {
        assert_eq!(other.site.get("/").await.status, 429);
        redis.calls("set") > 3
    })
    .await;
    holder.process.kill();
    until("the slot is free", async || other.site.get("/").await.status == 200).await;
}

#[tokio::test]
async fn a_websocket_holds_its_slot_until_its_tunnel_closes() {
    let redis = Redis::start();
    let [holder, other] = two_gateways(&redis, "1h").await;
    let mut socket = TcpStream::connect(holder.site.address).await.unwrap();
    let handshake = "GET /chat HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
                     Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    socket.write_all(handshake.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 101");
    for _ in 0..20 {
        assert_eq!(other.site.get("/").await.status, 429);
    }
    drop(socket);
    until("the slot is free", async || other.site.get("/").await.status == 200).await;
}

#[tokio::test]
async fn streams_that_a_drain_cuts_off_leave_their_slots_free() {
    let redis = Redis::start();
    let stream = async || Body::from_stream(stream::pending::<std::io::Result<String>>());
    let upstream = serve(Router::new().fallback(stream)).await;
    let rules = format!("[store]\nurl = '{}'\ntimeout = '30s'{}", redis.url(), limit("1 concurrent"));
    let other = Gateway::start(upstream, &rules);
    let mut holder = Gateway::launch(&super::file(upstream, &rules), |command| {
        command.args(["--drain-timeout", "100ms"]);
    });
    let _stream = holder.site.open("/", &[], ()).await;
    holder.process.signal("TERM");
    until("it has exited", async || holder.process.exit_status().is_some()).await;
    assert_eq!(other.site.open("/", &[], ()).await.status(), 200);
}
