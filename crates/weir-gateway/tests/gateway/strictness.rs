//! What RFC 9110 and RFC 9112 ask of a proxy, and who is blamed for a failure.

use std::{fs, sync::atomic::Ordering::SeqCst};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use weir_tests::{free_port, web::Site};

use super::{Gateway, limit, mirror};

#[tokio::test]
async fn a_request_that_servers_could_read_in_two_ways_is_refused() {
    let (upstream, reached) = mirror().await;
    let gateway = Gateway::start(upstream, "");
    let cases = [
        ("Host: a\r\nHost: b\r\n\r\n", 400),
        ("\r\n", 400),
        ("Host: a, b\r\n\r\n", 400),
        ("Host: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
        ("Host: a\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 501),
    ];
    for (rest, status) in cases {
        let reply = gateway.raw(&format!("POST / HTTP/1.1\r\nConnection: close\r\n{rest}")).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{rest:?}: {reply}");
    }
    assert_eq!(reached.load(SeqCst), 0);
    assert!(gateway.raw("GET / HTTP/1.0\r\n\r\n").await.contains(r#""via":"1.0 weir""#));
}

/// The status that a client gets when the upstream sends these bytes.
async fn status_after(response: String) -> u16 {
    let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::start(upstream.local_addr().unwrap(), "");
    let answer = async {
        let (mut stream, _) = upstream.accept().await.unwrap();
        stream.read_exact(&mut [0; 4]).await.unwrap();
        stream.write_all(response.as_bytes()).await.unwrap();
        stream
    };
    tokio::join!(gateway.site.get("/"), answer).0.status
}

#[tokio::test]
async fn a_response_that_cannot_be_passed_on_whole_is_502() {
    let coded = "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n";
    assert_eq!(status_after(coded.to_owned()).await, 502);
    let with_headers = |count| format!("HTTP/1.1 204 OK\r\n{}\r\n", "Set-Cookie: a\r\n".repeat(count));
    assert_eq!(status_after(with_headers(101)).await, 502);
    assert_eq!(status_after(format!("HTTP/1.1 103 Early Hints\r\n\r\n{}", with_headers(90))).await, 204);
}

#[tokio::test]
async fn a_client_that_stalls_its_own_body_gets_408() {
    let gateway = Gateway::start(mirror().await.0, "upstream_timeout = '1s'");
    let reply = gateway.raw("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\nhalf").await;
    assert!(reply.starts_with("HTTP/1.1 408") && !gateway.process.output().contains("upstream"), "{reply}");
}

#[tokio::test]
async fn a_failed_upstream_gives_a_grpc_call_a_grpc_status() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (upstream, code) in
        [(([127, 0, 0, 1], free_port()).into(), "14"), (silent.local_addr().unwrap(), "4")]
    {
        let gateway = Gateway::start(upstream, "upstream_timeout = '1s'");
        let reply = Site::http2(gateway.site.address)
            .send("POST /a.B/C", &["content-type: application/grpc"], ())
            .await;
        assert_eq!((reply.status, reply.header("grpc-status")), (200, code));
    }
}

#[tokio::test]
async fn via_is_extended_and_te_is_named_in_connection() {
    let gateway = Gateway::start(mirror().await.0, "");
    let seen = gateway.site.send("/", &["via: 1.1 edge", "te: trailers"], ()).await.json();
    assert_eq!([&seen["via"], &seen["te"], &seen["connection"]], ["1.1 edge, 1.1 weir", "trailers", "te"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_clients_connection_has_tcp_keepalive() {
    let gateway = Gateway::start(mirror().await.0, "");
    gateway.site.get("/").await;
    let port = format!(":{:04X}", gateway.site.address.port());
    weir_tests::until("the kernel runs a keepalive timer", async || {
        fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|line| {
            let fields = Vec::from_iter(line.split_whitespace());
            fields[1].ends_with(&port) && fields[3] == "01" && fields[5].starts_with("02:")
        })
    })
    .await;
}

#[tokio::test]
async fn a_reload_cannot_point_the_upstream_at_the_running_listener() {
    let gateway = Gateway::start(mirror().await.0, "");
    let text = format!("listen = '127.0.0.1:{}'\nupstream = 'http://{}'", free_port(), gateway.site.address);
    fs::write(gateway.path("weir.toml"), text).unwrap();
    gateway.logs("leads to one of the running listeners", 1).await;
    assert_eq!(gateway.site.get("/").await.status, 200);
}

#[tokio::test]
async fn a_forwarding_header_does_not_pass_as_a_trailer() {
    let upstream = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::start(upstream.local_addr().unwrap(), &limit("9/s"));
    let mut client = tokio::net::TcpStream::connect(gateway.site.address).await.unwrap();
    let request = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nTrailer: x-real-ip, x-sum\r\n\r\n\
                   1\r\na\r\n0\r\nx-real-ip: 192.0.2.6\r\nx-sum: 7\r\n\r\n";
    client.write_all(request.as_bytes()).await.unwrap();
    let (mut stream, mut seen) = (upstream.accept().await.unwrap().0, String::new());
    while !seen.ends_with("x-sum: 7\r\n\r\n") {
        seen.push(stream.read_u8().await.unwrap().into());
    }
    assert!(!seen.contains("192.0.2.6"), "{seen}");
}
