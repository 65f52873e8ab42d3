//! `settle = "llm"`.

use std::sync::atomic::Ordering::SeqCst;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use weir_tests::until;

use super::{
    RESERVED, Shop,
    providers::{self, COST, LAST_WORD, PRICES},
};

const CHAT: &str = "POST /v1/chat/completions";
/// Its text has 40 bytes, so it is estimated at 10 tokens.
const STREAM: &str = r#"{"model":"m","stream":true,"messages":[{"role":"user","content":[
    {"type":"text","text":"0123456789 123456789 123456789 123456789"},
    {"type":"image_url","image_url":{"url":"data:image/png;base64,AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"}}]}]}"#;
const GEMINI: &str = "POST /v1beta/models/m:streamGenerateContent?alt=sse";

/// Each stream, with its estimate if it ends after its text: 6 output tokens, and what is known of the input.
const STREAMS: [(&str, u64); 5] = [
    (CHAT, 2 * 10 + 60),
    ("POST /v1/completions", 2 * 10 + 60),
    ("POST /v1/responses", 2 * 10 + 60),
    ("POST /v1/messages", 2 * 100 + 30 + 60),
    (GEMINI, 2 * 100 + 30 + 60),
];

/// Reads a stream up to the last of its text, and returns what is left of it.
async fn read_text(shop: &Shop, org: &str, line: &str, way: &str) -> hyper::body::Incoming {
    let headers = [format!("authorization: Bearer key-{org}"), format!("x-mock: {way}")];
    let mut body =
        shop.gateway.site.open(line, &headers.each_ref().map(String::as_str), STREAM).await.into_body();
    let mut text = Vec::new();
    while !String::from_utf8_lossy(&text).contains(LAST_WORD) {
        text.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
    }
    body
}

#[tokio::test(flavor = "multi_thread")]
async fn every_provider_is_billed_to_the_token_and_its_bytes_pass_unchanged_however_they_are_split() {
    let shop = Shop::selling(PRICES).await;
    let asks = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
    let mut cases = Vec::from_iter(STREAMS.map(|(line, _)| (line, STREAM, COST)));
    cases.extend(STREAMS[..4].iter().map(|(line, _)| (*line, "{}", COST)));
    cases.extend([
        (CHAT, asks, COST),
        (CHAT, r#"{"stream":true,"stream_options":{"include_usage":false}}"#, COST),
        ("POST /v1beta/models/m:generateContent", "{}", COST),
        ("POST /v1beta/models/m:streamGenerateContent", "{}", COST),
        ("POST /v1/embeddings", "{}", 200),
    ]);
    for (number, (line, request, cost)) in cases.into_iter().enumerate() {
        let direct = providers::respond(&line[5..].parse().unwrap(), request).into_body();
        for way in ["whole", "bytes", "crlf"] {
            let org = format!("{number}-{way}");
            let reply = shop.send(&org, line, &[&format!("x-mock: {way}")], request).await;
            assert_eq!(
                reply.body,
                if way == "crlf" { direct.replace('\n', "\r\n") } else { direct.clone() },
                "{org}"
            );
            shop.bills(&org, cost).await;
        }
    }
    shop.reports_missing(0).await;
    assert_eq!(shop.estimates().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_is_asked_for_its_usage_and_for_no_compression() {
    let shop = Shop::selling(PRICES).await;
    let request = r#"{"seed":12345678901234567890123,"str\u0065am":true,"stream_options":{"other":1.50}}"#;
    for line in [CHAT, "POST /V1/chat/%43ompletions/"] {
        shop.send("a", line, &["accept-encoding: gzip, br", "range: bytes=0-9"], request).await;
        let (headers, body) = shop.service.last_request();
        let expected = r#"{"seed":12345678901234567890123,"stream":true,"stream_options":{"other":1.50,"include_usage":true}}"#;
        assert_eq!(body, expected);
        assert!(headers["accept-encoding"] == "identity" && !headers.contains_key("range"));
    }
    // The other APIs refuse that option.
    for line in ["POST /v1/responses", "POST /v1/messages"] {
        shop.send("a", line, &[], STREAM).await;
        assert_eq!(shop.service.last_request().1, STREAM);
    }
    let large = json!({ "stream": true, "prompt": "x".repeat(3 << 20) }).to_string();
    shop.send("large", CHAT, &[], &large).await;
    assert_eq!(
        shop.service.last_request().1.parse::<Value>().unwrap()["stream_options"]["include_usage"],
        true
    );
    shop.bills("large", COST).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_the_upstream_might_read_differently_is_refused_and_costs_nothing() {
    let shop = Shop::selling(PRICES).await;
    let cases = [
        (r#"{"stream":false,"stream":true}"#, "at most once"),
        (r#"{"Stream":true}"#, "lower case"),
        (r#"{"ſtream":true}"#, "lower case"),
        (r#"{"stream":true,"stream_options":{"include_usage":true},"stream_options":null}"#, "at most once"),
        (r#"{"stream":true,"stream_options":{"include_usage":true,"include_usage":false}}"#, "at most once"),
        (r#"{"stream":"yes"}"#, "true or false"),
        (r#"{"stream":true,"stream_options":[]}"#, "must be an object"),
        (r#"{"stream":true,"temperature":NaN}"#, "one JSON object"),
        (r#"{"stream":false}{"stream":true}"#, "one JSON object"),
    ];
    for (request, words) in cases {
        let reply = shop.send("a", CHAT, &[], request).await;
        assert!(reply.status == 400 && reply.body.contains(words), "{request}: {reply:?}");
    }
    assert_eq!(shop.send("a", CHAT, &["content-encoding: gzip"], "{}").await.status, 400);
    assert_eq!(shop.send("a", "POST /v1/responses", &[], r#"{"background":true}"#).await.status, 400);
    let head = format!(
        "{CHAT} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key-a\r\ncontent-length: 33554433\r\n\r\n"
    );
    assert!(shop.gateway.raw(&head).await.starts_with("HTTP/1.1 413"));
    assert!(shop.service.script().requests.is_empty());
    shop.bills("a", 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_hangs_up_before_the_usage_still_pays_for_it() {
    let shop = Shop::selling(PRICES).await;
    for (number, (line, _)) in STREAMS.into_iter().enumerate() {
        drop(read_text(&shop, &number.to_string(), line, "pause").await);
        shop.bills(&number.to_string(), COST).await;
    }
    for (org, way, cost) in [("late", "late", COST), ("silent", "silent", 2 * 10)] {
        let mut stream = TcpStream::connect(shop.gateway.site.address).await.unwrap();
        let head =
            format!("{CHAT} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key-{org}\r\nx-mock: {way}\r\n");
        let requests = shop.service.script().requests.len();
        stream
            .write_all(format!("{head}content-length: {}\r\n\r\n{STREAM}", STREAM.len()).as_bytes())
            .await
            .unwrap();
        until("the upstream has the request", async || shop.service.script().requests.len() > requests).await;
        drop(stream);
        shop.bills(org, cost).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_generation_without_its_final_usage_is_estimated_and_an_abandoned_one_is_cancelled() {
    let shop = Shop::selling(PRICES).await;
    for (number, (line, _)) in STREAMS.into_iter().enumerate() {
        drop(read_text(&shop, &format!("hang{number}"), line, "hang").await);
        assert!(read_text(&shop, &format!("break{number}"), line, "break").await.collect().await.is_err());
    }
    for (number, (_, estimate)) in STREAMS.into_iter().enumerate() {
        shop.bills(&format!("hang{number}"), estimate).await;
        shop.bills(&format!("break{number}"), estimate).await;
    }
    until("the upstream is cancelled", async || shop.service.script().hanging.load(SeqCst) == 0).await;
    assert_eq!(shop.estimates().await, 10);

    // Some servers ignore `include_usage`.
    let events = providers::respond(&"/chat/completions".parse().unwrap(), STREAM).into_body();
    shop.service.responds(200, &[], &events);
    shop.send("ignored", CHAT, &[], STREAM).await;
    shop.bills("ignored", STREAMS[0].1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_a_stop_cuts_off_is_billed_for_what_it_has_sent() {
    let mut shop = Shop::selling(PRICES).await;
    let text = std::fs::read_to_string(shop.gateway.path("weir.toml")).unwrap();
    shop.gateway = crate::Gateway::launch(&text, |command| _ = command.args(["--drain-timeout", "1s"]));
    let _open = read_text(&shop, "a", CHAT, "hang").await;
    shop.gateway.process.signal("TERM");
    until("the gateway has stopped", async || shop.gateway.process.exit_status().is_some()).await;
    // Either Redis has the refund, or the log has it for `weir recover`.
    std::fs::write(shop.gateway.path("log"), shop.gateway.process.output()).unwrap();
    shop.gateway.command("recover log");
    shop.bills("a", STREAMS[0].1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_generates_nothing_is_refunded() {
    let shop = Shop::selling(PRICES).await;
    shop.send("a", "POST /v1/messages", &[], "{}").await;
    shop.send("a", "GET /v1/models", &[], "").await;
    shop.send("a", "POST /v1/messages/count_tokens", &[], STREAM).await;
    shop.service.responds(200, &[], &providers::respond(&"/responses".parse().unwrap(), "").into_body());
    shop.send("a", "GET /v1/responses/resp_1", &[], "").await;
    shop.send("a", "POST /v1/chat/completions/chatcmpl-1", &[], r#"{"metadata":{}}"#).await;
    for status in [400, 429, 500, 529] {
        shop.service.responds(status, &[], r#"{"error":{"message":"no"}}"#);
        assert_eq!(shop.send("a", CHAT, &[], STREAM).await.status, status);
    }
    shop.bills("a", COST).await;
    shop.reports_missing(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_success_that_is_not_counted_in_tokens_costs_its_reservation() {
    let shop = Shop::selling(&format!("{PRICES}\ncosts = {{ '/v1/images/{{*rest}}' = 5000 }}")).await;
    shop.service.responds(200, &[], r#"{"created": 1, "data": [{"b64_json": "AA"}]}"#);
    shop.send("a", "POST /v1/images/generations", &[], r#"{"prompt":"x"}"#).await;
    shop.send("a", "POST /predict", &[], "{}").await;
    shop.service.responds(200, &[("content-type", "audio/mpeg")], "ID3 sound");
    shop.send("a", "POST /v1/audio/speech", &[], r#"{"input":"x"}"#).await;
    shop.service.responds(500, &[], "{}");
    shop.send("a", "POST /v1/images/generations", &[], "{}").await;
    shop.bills("a", 5000 + 2 * RESERVED).await;
    shop.reports_missing(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_response_passes_unchanged_and_keeps_its_reservation() {
    let shop = Shop::selling(PRICES).await;
    let usage = r#""usage":{"prompt_tokens":1,"completion_tokens":1}"#;
    let bodies = [
        format!("{{{usage},]"),
        format!("{{{usage}"),
        format!(r#"{{"a":{}{},{usage}}}"#, "[".repeat(5000), "]".repeat(5000)),
        format!("data: {{{usage}\n\ndata: [DONE]\n\n"),
        "<html>It works!</html>".to_owned(),
    ];
    for (number, body) in (1..).zip(bodies) {
        shop.service.responds(200, &[], &body);
        assert_eq!(shop.send("a", CHAT, &[], STREAM).await.body, body);
        shop.reports_missing(number).await;
        shop.bills("a", number * RESERVED).await;
    }
    shop.gateway.logs("cost_missing", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_gateways_bill_to_the_token_through_an_outage() {
    let mut shop = Shop::selling(PRICES).await;
    let second =
        crate::Gateway::launch(&std::fs::read_to_string(shop.gateway.path("weir.toml")).unwrap(), |_| {});
    let sites = [shop.gateway.site.clone(), second.site.clone()];
    let ask = async || {
        let headers = ["authorization: Bearer key-a", "x-mock: pause"];
        let replies = (0..20).map(|n| sites[n % 2].send(CHAT, &headers, STREAM));
        assert!(futures_util::future::join_all(replies).await.iter().all(|reply| reply.status == 200));
    };
    ask().await;
    shop.bills("a", 20 * COST).await;
    let begun_before = read_text(&shop, "a", CHAT, "pause").await;
    shop.redis.process.kill();
    begun_before.collect().await.unwrap();
    ask().await;
    shop.redis.restart();
    shop.bills("a", 41 * COST).await;
    assert_eq!(shop.gateway.command("usage tokens a --json").json()["units"], 41 * COST);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_limit_that_settles_gets_the_cost_at_its_own_prices_in_shadow_and_on_cluster() {
    let cluster = weir_tests::Cluster::start(false);
    let user = "[[limit]]\nname = 'user'\nkey = ['lookup:org', 'lookup:user']\nrate = '9000/day in UTC'\nsettle = 'llm'\nmode = 'shadow'";
    let mut shop = Shop::open("", "", &(super::tokens(PRICES) + user)).await;
    let text = std::fs::read_to_string(shop.gateway.path("weir.toml")).unwrap();
    let text = text.replace(
        &format!("url = '{}'", shop.redis.url()),
        &format!("cluster = {:?}", cluster.nodes[0].url()),
    );
    shop.gateway = crate::Gateway::launch(&text, |_| {});
    shop.limiter = weir_tests::patient().redis(cluster.config()).unwrap();
    shop.send("a", CHAT, &[], STREAM).await;
    shop.bills("a", COST).await;
    let units = || shop.gateway.command("usage user a 7 --json").json()["units"].clone();
    until("the shadow limit is settled", async || units() == 180).await;
}
