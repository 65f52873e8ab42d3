use std::{net::SocketAddr, sync::Arc};

use axum::{Router, body::Body, routing::get};
use futures_util::StreamExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{net::TcpListener, sync::mpsc};
use tonic::{Code, transport::Channel};
use tonic_health::{
    ServingStatus,
    pb::{HealthCheckRequest, health_client::HealthClient},
    server::{HealthReporter, health_reporter},
};
use weir_tests::{
    Certificates, PATIENCE,
    web::{Site, chat, serve, websocket_echo},
};

use super::{Gateway, limit};

/// gRPC, a WebSocket and a page.
fn upstream() -> (HealthReporter, Router) {
    let (reporter, health) = health_reporter();
    let app = Router::new().route("/", get("hello")).route("/chat", get(websocket_echo));
    (reporter, app.route_service("/grpc.health.v1.Health/{method}", health))
}

/// Uses each protocol through a gateway that admits five requests.
async fn everything_works(gateway: &Gateway, reporter: &HealthReporter) {
    let address = gateway.site.address;
    assert_eq!(gateway.site.get("/").await.body, "hello");
    assert_eq!(chat(address, "/chat").await, Ok(()));

    let mut client = HealthClient::new(
        Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap(),
    );
    let about = |service: &str| HealthCheckRequest { service: service.to_owned() };
    assert_eq!(client.check(about("absent")).await.unwrap_err().code(), Code::NotFound);
    // A call that succeeds has its status in the trailers.
    assert_eq!(client.check(about("")).await.unwrap().metadata().get("grpc-status").unwrap(), "0");
    let mut stream = client.watch(about("")).await.unwrap().into_inner();
    assert_eq!(stream.message().await.unwrap().unwrap().status, 1);
    reporter.set_service_status("", ServingStatus::NotServing).await;
    assert_eq!(stream.message().await.unwrap().unwrap().status, 2);

    assert_eq!(client.check(about("")).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(chat(address, "/chat").await, Err(429));
}

#[tokio::test]
async fn grpc_and_websockets_reach_an_http_upstream() {
    let (reporter, app) = upstream();
    everything_works(&Gateway::start(serve(app).await, &limit("5/day")), &reporter).await;
}

async fn serve_tls(app: Router, certificates: &Certificates) -> SocketAddr {
    let chain = vec![CertificateDer::from_pem_slice(certificates.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(certificates.key.as_bytes()).unwrap();
    let mut config =
        rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let (acceptor, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (handshake, service) = (acceptor.accept(stream), TowerToHyperService::new(app.clone()));
            tokio::spawn(async move {
                let io = TokioIo::new(handshake.await?);
                auto::Builder::new(TokioExecutor::new()).serve_connection_with_upgrades(io, service).await
            });
        }
    });
    address
}

#[tokio::test]
async fn they_reach_an_https_upstream_whose_certificate_is_checked() {
    let ((reporter, app), certificates) = (upstream(), Certificates::generate());
    let text = format!(
        "listen = '127.0.0.1:0'\nupstream = 'https://{}'{}",
        serve_tls(app, &certificates).await,
        limit("5/day")
    );
    let trusting = |certificates: &Certificates| {
        Gateway::launch(&text, |command| {
            command.env("SSL_CERT_FILE", certificates.path("ca.pem"));
        })
    };
    everything_works(&trusting(&certificates), &reporter).await;
    assert_eq!(trusting(&Certificates::generate()).site.get("/").await.status, 502);
}

#[tokio::test]
async fn bodies_stream_both_ways_as_they_are_sent() {
    let echo = Router::new().fallback(async |body: Body| ([("content-type", "text/event-stream")], body));
    let gateway = Gateway::start(serve(echo).await, "");
    for site in [gateway.site.clone(), Site::http2(gateway.site.address)] {
        let (sender, mut receiver) = mpsc::unbounded_channel::<std::io::Result<String>>();
        let upload = Body::from_stream(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)));
        sender.send(Ok("data: 0\n\n".to_owned())).unwrap();
        let mut events = Body::new(site.open("POST /", &[], upload).await.into_body()).into_data_stream();
        // Each event is sent only once the one before has come back.
        for n in 0..5 {
            let event = tokio::time::timeout(PATIENCE, events.next()).await.unwrap();
            assert_eq!(event.unwrap().unwrap(), format!("data: {n}\n\n"));
            sender.send(Ok(format!("data: {}\n\n", n + 1))).unwrap();
        }
    }
}

#[tokio::test]
async fn grpc_clients_that_stop_reading_hold_up_no_other() {
    let chunk = bytes::Bytes::from(vec![0; 1 << 16]);
    let endless =
        async move || Body::from_stream(futures_util::stream::repeat(chunk).map(std::io::Result::Ok));
    let gateway = Gateway::start(serve(Router::new().fallback(endless)).await, "");
    let mut stalled = Vec::new();
    for _ in 0..8 {
        let response =
            Site::http2(gateway.site.address).open("POST /", &["content-type: application/grpc"], ()).await;
        let mut body = Body::new(response.into_body()).into_data_stream();
        let read = body.by_ref().take(600).count();
        assert_eq!(tokio::time::timeout(PATIENCE, read).await.unwrap(), 600);
        stalled.push(body);
    }
}
