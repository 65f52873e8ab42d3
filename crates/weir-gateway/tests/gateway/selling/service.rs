//! A seller's service: it has the plans, takes the thresholds, and plays a language model.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, body::Body, extract::State, response::Response, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, request::Parts};
use serde_json::{Value, json};
use weir_tests::{ms, web::serve};

use super::{PLAN, providers};

#[derive(Clone)]
pub(super) struct Service {
    pub(super) address: SocketAddr,
    state: Arc<Mutex<Script>>,
}

/// What the service does, and what it has seen.
#[derive(Default)]
pub(super) struct Script {
    /// The status and the body for every lookup, in place of the usual answer.
    pub(super) plan: Option<(u16, String)>,
    pub(super) lookup_time: Duration,
    pub(super) lookups: Vec<(HeaderMap, String)>,
    /// So many of the next thresholds get 500.
    pub(super) failing_thresholds: usize,
    pub(super) thresholds: Vec<(HeaderMap, Value)>,
    /// The response to every request, in place of a provider's.
    pub(super) response: Option<Response<String>>,
    pub(super) requests: Vec<(HeaderMap, String)>,
    pub(super) last_uri: http::Uri,
    /// How many responses that hang are still open.
    pub(super) hanging: Arc<AtomicUsize>,
}

impl Service {
    pub(super) async fn start() -> Self {
        let state = Arc::default();
        let app =
            Router::new().route("/plan", post(plan)).route("/threshold", post(threshold)).fallback(model);
        let app = app.layer(axum::extract::DefaultBodyLimit::disable()).with_state(Arc::clone(&state));
        Self { address: serve(app).await, state }
    }

    pub(super) fn script(&self) -> MutexGuard<'_, Script> {
        self.state.lock().unwrap()
    }

    pub(super) fn answers(&self, plan: Value) {
        self.script().plan = Some((200, plan.to_string()));
    }

    pub(super) fn responds(&self, status: u16, headers: &[(&str, &str)], body: &str) {
        let response = headers
            .iter()
            .fold(Response::builder(), |response, (name, value)| response.header(*name, *value));
        self.script().response = Some(response.status(status).body(body.to_owned()).unwrap());
    }

    pub(super) fn last_request(&self) -> (HeaderMap, String) {
        self.script().requests.last().unwrap().clone()
    }
}

type Shared = State<Arc<Mutex<Script>>>;

async fn plan(State(script): Shared, headers: HeaderMap, body: String) -> Response<String> {
    let key = body.parse::<Value>().unwrap()["key"].as_str().unwrap().to_owned();
    let usual = match key.strip_prefix("key-") {
        Some(org) => json!({ "ids": { "org": org, "user": 7 }, "rates": { "tokens": PLAN } }),
        None => json!({ "valid": false }),
    };
    let (time, (status, body)) = {
        let mut script = script.lock().unwrap();
        script.lookups.push((headers, key));
        (script.lookup_time, script.plan.clone().unwrap_or((200, usual.to_string())))
    };
    tokio::time::sleep(time).await;
    Response::builder().status(status).body(body).unwrap()
}

async fn threshold(State(script): Shared, headers: HeaderMap, body: String) -> http::StatusCode {
    let mut script = script.lock().unwrap();
    script.thresholds.push((headers, body.parse().unwrap()));
    let fails = script.thresholds.len() <= script.failing_thresholds;
    if fails { http::StatusCode::INTERNAL_SERVER_ERROR } else { http::StatusCode::NO_CONTENT }
}

struct Hanging(Arc<AtomicUsize>);

impl Drop for Hanging {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// The header `x-mock` says how the response is sent. Some ways stop it after the event that has the last of its text.
async fn model(State(script): Shared, head: Parts, request: String) -> Response {
    let way = head.headers.get("x-mock").map_or("", |way| way.to_str().unwrap()).to_owned();
    let (response, hanging) = {
        let mut script = script.lock().unwrap();
        script.last_uri = head.uri.clone();
        script.requests.push((head.headers.clone(), request.clone()));
        (
            script.response.clone().unwrap_or_else(|| providers::respond(&head.uri, &request)),
            script.hanging.clone(),
        )
    };
    let hang = || {
        hanging.fetch_add(1, SeqCst);
        let guard = Hanging(hanging.clone());
        async move {
            let _guard = guard;
            std::future::pending::<io::Result<Bytes>>().await
        }
    };
    let (head, body) = response.into_parts();
    let body = if way == "crlf" { body.replace('\n', "\r\n") } else { body };
    let middle = body.find(providers::LAST_WORD).and_then(|at| Some(at + body[at..].find("\n\n")? + 2));
    let mut rest = Bytes::from(body.clone());
    let start = stream::iter([Ok(rest.split_to(middle.unwrap_or(body.len() / 2)))]);
    let later =
        |piece: io::Result<Bytes>| stream::once(async { (tokio::time::sleep(ms(100)).await, piece).1 });
    let body = match way.as_str() {
        "bytes" | "crlf" => {
            Body::from_stream(stream::iter(body.into_bytes()).map(|byte| io::Result::Ok(vec![byte])))
        }
        "break" => Body::from_stream(start.chain(later(Err(io::ErrorKind::Other.into())))),
        "pause" => Body::from_stream(start.chain(later(Ok(rest)))),
        "hang" => Body::from_stream(start.chain(stream::once(hang()))),
        "silent" => Body::from(hang().await.unwrap()),
        "late" => (tokio::time::sleep(ms(300)).await, Body::from(body)).1,
        _ => Body::from(body),
    };
    Response::from_parts(head, body)
}
