//! What it costs the gateway to look plans up and to read each response's cost.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Instant};

use axum::{Router, body::Body, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use tokio::sync::Barrier;
use tower_weir::{Key, Limit};
use weir_tests::{
    Nginx, Process, Redis, ms, peak_memory,
    web::{Site, serve},
};

use crate::{
    gateway::{ROUNDS, weir, wrk},
    load::{grouped, quantile, table},
};

const STREAMS: usize = 1000;
const EVENTS: usize = 200;
const PLAN: &str = "1000000000000/month";
const TOKEN: [&str; 1] = ["authorization: Bearer key"];
const REQUEST: &str = r#"{"stream":true,"messages":[{"role":"user","content":"Tell me a story."}]}"#;
const EVENT: &str = "data: {\"id\":\"chatcmpl-1\",\"choices\":[{\"index\":0,\"delta\":{\"content\":\"word \"}}],\"usage\":null}\n\n";
const USAGE: &str = r#""usage":{"prompt_tokens":21,"completion_tokens":12000}"#;

/// Streams at `/many` all wait until every one is open, and then send an event every 10 ms.
async fn service() -> SocketAddr {
    let end = || stream::iter([Bytes::from(format!("data: {{\"choices\":[],{USAGE}}}\n\ndata: [DONE]\n\n"))]);
    let body = |pieces: stream::BoxStream<'static, Bytes>| Body::from_stream(pieces.map(Ok::<_, Infallible>));
    let all_open = Arc::new(Barrier::new(STREAMS));
    let many = async move || {
        all_open.wait().await;
        let events =
            stream::iter(0..EVENTS).then(async |_| (tokio::time::sleep(ms(10)).await, Bytes::from(EVENT)).1);
        body(events.chain(end()).boxed())
    };
    let json = move |pieces: usize| {
        let text = stream::repeat(Bytes::from("word ".repeat(10_000))).take(pieces);
        let numbers = stream::repeat(Bytes::from("0.12345678,".repeat(4546))).take(pieces);
        let one = |text: String| stream::iter([Bytes::from(text)]);
        let start = one("{\"text\":\"".into()).chain(text).chain(one("\",\"data\":[".into()));
        body(start.chain(numbers).chain(one(format!("0],{USAGE}}}"))).boxed())
    };
    let app = Router::new()
        .route("/plan", post(async || format!(r#"{{"ids":{{"org":"acme"}},"rates":{{"tokens":"{PLAN}"}}}}"#)))
        .route("/many/completions", post(many))
        .route(
            "/one/completions",
            post(async move || body(stream::iter([Bytes::from(EVENT)]).chain(end()).boxed())),
        )
        .route("/small", post(async move || json(10)))
        .route("/large", post(async move || json(1000)));
    serve(app).await
}

struct Bench {
    folder: tempfile::TempDir,
    redis: Redis,
    service: SocketAddr,
}

impl Bench {
    /// A gateway with the same limit as [`metered`](Self::metered), but neither a lookup nor a settlement.
    fn unmetered(&self, upstream: u16) -> (Process, u16) {
        self.gateway(upstream, &format!("[[limit]]\nname = 'plain'\nkey = 'bearer'\nrate = '{PLAN}'"))
    }

    fn metered(&self, upstream: u16, settle: &str) -> (Process, u16) {
        let lookup = format!("[lookup]\nurl = 'http://{}/plan'\n", self.service);
        self.gateway(upstream, &format!("{lookup}[[limit]]\nname = 'tokens'\nkey = 'lookup:org'\nrate = '0/month'\ncost = 300\n{settle}"))
    }

    fn gateway(&self, upstream: u16, rest: &str) -> (Process, u16) {
        weir(self.folder.path(), upstream, &format!("[store]\nurl = '{}'\n{rest}", self.redis.url()))
    }

    fn pair(&self) -> [(Process, Site); 2] {
        let port = self.service.port();
        [self.unmetered(port), self.metered(port, "settle = 'llm'")]
            .map(|(process, port)| (process, Site::new(([127, 0, 0, 1], port).into())))
    }

    async fn billed(&self) -> u64 {
        tokio::time::sleep(ms(500)).await;
        let limit = Limit::new("tokens", PLAN.parse().unwrap());
        self.redis.limiter().peek(&limit, &Key::id("acme")).await.unwrap().used()
    }
}

pub async fn run() {
    let bench =
        Bench { folder: tempfile::tempdir().unwrap(), redis: Redis::start(), service: service().await };
    streams(&bench).await;
    first_byte(&bench).await;
    large_response(&bench).await;
    tokio::task::block_in_place(|| cached_lookup(&bench));
}

fn peak(process: &Process) -> f64 {
    peak_memory(process.id()).unwrap() as f64
}

async fn streams(bench: &Bench) {
    let mut each = Vec::new();
    for (process, site) in bench.pair() {
        let before = peak(&process);
        let replies =
            join_all((0..STREAMS).map(|_| site.send("POST /many/completions", &TOKEN, REQUEST))).await;
        assert!(replies.iter().all(|reply| reply.body.matches("word").count() == EVENTS));
        each.push((peak(&process) - before) / STREAMS as f64 / 1000.0);
        tokio::time::sleep(ms(500)).await;
    }
    table("1,000 concurrent streams", "tokens generated | billed | kB each, unmetered | metered");
    let [generated, billed] = [STREAMS as f64 * 12_021.0, bench.billed().await as f64].map(grouped);
    println!("| {generated} | {billed} | {:.1} | {:.1} |", each[0], each[1]);
}

async fn first_byte(bench: &Bench) {
    let gateways = bench.pair();
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..4000 {
        let start = Instant::now();
        let mut body = gateways[turn % 2].1.open("POST /one/completions", &TOKEN, REQUEST).await.into_body();
        body.frame().await.unwrap().unwrap();
        times[turn % 2].push(start.elapsed().as_secs_f64() * 1000.0);
        body.collect().await.unwrap();
    }
    table("Time to the first byte, in turns", "gateway | p50 ms | p99 ms");
    for (name, mut times) in ["unmetered", "metered"].into_iter().zip(times) {
        println!("| {name} | {:.3} | {:.3} |", quantile(&mut times, 0.5), quantile(&mut times, 0.99));
    }
}

async fn large_response(bench: &Bench) {
    table("One JSON response, half text and half numbers", "MB | billed | seconds | peak MiB");
    for path in ["POST /small", "POST /large"] {
        let [_, (process, site)] = bench.pair();
        let (before, start) = (bench.billed().await, Instant::now());
        let body = site.open(path, &TOKEN, "{}").await.into_body().into_data_stream();
        let bytes = body.fold(0, async |bytes, data| bytes + data.unwrap().len()).await;
        let seconds = start.elapsed().as_secs_f64();
        let billed = grouped((bench.billed().await - before) as f64);
        println!("| {} | {billed} | {seconds:.2} | {:.1} |", bytes / 1_000_000, peak(&process) / 1_048_576.0);
    }
}

fn cached_lookup(bench: &Bench) {
    let upstream = Nginx::start("1", "", "add_header x-cost 5; return 200 'hello';");
    let port = upstream.port;
    let gateways =
        [bench.unmetered(port), bench.metered(port, ""), bench.metered(port, "settle = 'header:x-cost'")];
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| gateways.each_ref().map(|(_, port)| wrk(*port, 1))));
    assert!(rounds.iter().flatten().all(|figures| figures[4] == 0.0), "some requests were refused");
    table("100 connections, one customer", "gateway | requests/s | of unmetered");
    for (n, name) in
        ["unmetered", "a cached lookup", "a cached lookup and a settlement"].into_iter().enumerate()
    {
        let rate = quantile(&mut Vec::from_iter(rounds.iter().map(|round| round[n][0])), 0.5);
        let ratio = quantile(&mut Vec::from_iter(rounds.iter().map(|round| round[n][0] / round[0][0])), 0.5);
        println!("| {name} | {} | {:.0}% |", grouped(rate), 100.0 * ratio);
    }
}
