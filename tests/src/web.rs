//! HTTP on real sockets, and straight into a router.

use std::net::SocketAddr;

use axum::{Router, body::Body};
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, handshake::server::create_response_with_body, protocol::Role},
};
use tower::ServiceExt;
use tower_weir::PeerAddr;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    pub async fn read<B: hyper::body::Body<Error: std::fmt::Debug>>(response: Response<B>) -> Self {
        let (parts, body) = response.into_parts();
        let body = String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned();
        Self { status: parts.status.as_u16(), headers: parts.headers, body }
    }

    /// The header's one line, or nothing.
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        assert!(self.headers.get_all(name).iter().count() <= 1, "{name} is repeated in {self:?}");
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// A request from a line such as `POST /login` or `/`, and headers such as `x-api-key: one`.
pub fn request(line: &str, headers: &[&str]) -> Request<Body> {
    let (method, target) = line.split_once(' ').unwrap_or(("GET", line));
    let mut request = Request::builder().method(method).uri(target);
    for header in headers {
        let (name, value) = header.split_once(':').unwrap();
        request = request.header(name, value.trim_start().as_bytes());
    }
    request.body(Body::empty()).unwrap()
}

/// Calls `app` directly, as if from the address `peer`.
pub async fn call_from(app: &Router, peer: &str, line: &str, headers: &[&str]) -> Reply {
    let mut request = request(line, headers);
    request
        .extensions_mut()
        .insert(PeerAddr::new((peer.parse::<std::net::IpAddr>().unwrap(), 50_000).into()));
    Reply::read(app.clone().oneshot(request).await.unwrap()).await
}

pub const CLIENT: &str = "203.0.113.7";

pub async fn call(app: &Router, line: &str, headers: &[&str]) -> Reply {
    call_from(app, CLIENT, line, headers).await
}

pub async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future(),
    );
    address
}

/// A pooled client for one server.
#[derive(Clone)]
pub struct Site {
    pub address: SocketAddr,
    client: Client<HttpConnector, Body>,
}

impl Site {
    pub fn new(address: SocketAddr) -> Self {
        Self::speaking(address, false)
    }

    pub fn http2(address: SocketAddr) -> Self {
        Self::speaking(address, true)
    }

    fn speaking(address: SocketAddr, http2: bool) -> Self {
        let mut tcp = HttpConnector::new();
        // Otherwise a request can wait 40 ms for the acknowledgement of the one before.
        tcp.set_nodelay(true);
        Self { address, client: Client::builder(TokioExecutor::new()).http2_only(http2).build(tcp) }
    }

    pub async fn open(
        &self,
        line: &str,
        headers: &[&str],
        body: impl Into<Body>,
    ) -> Response<hyper::body::Incoming> {
        let mut request = request(line, headers).map(|_| body.into());
        *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse().unwrap();
        self.client.request(request).await.unwrap()
    }

    pub async fn send(&self, line: &str, headers: &[&str], body: impl Into<Body>) -> Reply {
        Reply::read(self.open(line, headers, body).await).await
    }

    pub async fn get(&self, line: &str) -> Reply {
        self.send(line, &[], ()).await
    }
}

/// How many of `count` concurrent requests, spread over `sites`, get 200. The rest must get 429.
pub async fn admitted(sites: &[Site], count: usize) -> usize {
    let replies = futures_util::stream::iter(sites.iter().cycle().take(count)).map(|site| site.get("/"));
    let replies: Vec<Reply> = replies.buffer_unordered(48).collect().await;
    assert!(replies.iter().all(|reply| [200, 429].contains(&reply.status)));
    replies.iter().filter(|reply| reply.status == 200).count()
}

/// A handler that accepts a WebSocket and echoes its messages.
pub async fn websocket_echo(mut request: Request<Body>) -> Response<Body> {
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let io = TokioIo::new(upgrade.await.unwrap());
        let (replies, messages) = WebSocketStream::from_raw_socket(io, Role::Server, None).await.split();
        messages.forward(replies).await
    });
    create_response_with_body(&request, Body::empty).unwrap()
}

/// Has 20 messages echoed over a WebSocket, or gives the status that refused it.
pub async fn chat(address: SocketAddr, path: &str) -> Result<(), u16> {
    let stream = TcpStream::connect(address).await.unwrap();
    let mut socket = match tokio_tungstenite::client_async(format!("ws://{address}{path}"), stream).await {
        Err(tungstenite::Error::Http(response)) => return Err(response.status().as_u16()),
        other => other.unwrap().0,
    };
    for n in 0..20 {
        let message = Message::text(n.to_string().repeat(1000));
        socket.send(message.clone()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), message);
    }
    Ok(())
}

/// What `rules` say about a request such as `"POST /login"`.
pub fn explain(rules: &tower_weir::Rules, line: &str) -> String {
    let (method, target) = line.split_once(' ').unwrap();
    rules.explain_request(
        &http::Request::builder().method(method).uri(target).body(()).unwrap().into_parts().0,
    )
}
