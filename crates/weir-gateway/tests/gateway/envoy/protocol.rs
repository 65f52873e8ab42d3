//! The messages are spelled out as bytes here, so that these tests do not share the product's field numbers.

use http_body_util::BodyExt;
use serde_json::json;
use tonic::transport::Channel;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use weir_tests::{free_port, web::Site};

use super::{descriptor, post, service};
use crate::Gateway;

const DAILY: &str =
    "- { key: k, rate_limit: { name: n, unit: day, requests_per_unit: 3, algorithm: sliding-log } }";

/// A field of under 128 bytes that has a length.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

/// A request with the one entry `k`, and `more` fields in its descriptor.
fn request(value: &[u8], more: &[u8]) -> Vec<u8> {
    let entry = field(1, &[field(1, b"k"), field(2, value)].concat());
    [field(1, b"d"), field(2, &[&entry, more].concat())].concat()
}

/// The reply, or the gRPC status that came in its place.
async fn call(service: &Gateway, message: &[u8]) -> Result<Vec<u8>, String> {
    let line = "POST /envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    let body = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
    let response =
        Site::http2(service.site.address).open(line, &["content-type: application/grpc"], body).await;
    if let Some(status) = response.headers().get("grpc-status") {
        return Err(status.to_str().unwrap().to_owned());
    }
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
    Ok(body.to_bytes()[5..].to_vec())
}

#[tokio::test]
async fn grpc_has_envoys_field_numbers() {
    let service = service(DAILY, "");
    let limit = field(2, &[&[1 << 3, 3, 2 << 3, 4][..], &field(3, b"n")].concat());
    let reset = field(4, &[1 << 3, 0x80, 0xa3, 0x05]);
    let ok = |remaining: u8| {
        let status = [&[1 << 3, 1][..], &limit, &[3 << 3, remaining], &reset].concat();
        Ok([&[1 << 3, 1][..], &field(2, &status)].concat())
    };
    assert_eq!(call(&service, &request(b"a", &[])).await, ok(2));
    assert_eq!(call(&service, &request(b"\xff", &field(3, &[1 << 3, 2]))).await, ok(1));
    let two_hits = [&request(b"b", &[])[..], &[3 << 3, 2]].concat();
    assert_eq!(call(&service, &two_hits).await, ok(1));

    let over = call(&service, &two_hits).await.unwrap();
    assert!(over.starts_with(&[1 << 3, 2]));
    assert!(over.windows(15).any(|bytes| bytes[0] == (3 << 3 | 2) && bytes[2..] == field(1, b"retry-after")));
}

#[tokio::test]
async fn a_bad_request_and_a_failed_store_are_grpc_errors() {
    let service =
        service(DAILY, &format!("[store]\nurl = 'redis://127.0.0.1:{}'\non_failure = 'open'", free_port()));
    for (message, code) in
        [(&field(1, b"d")[..], "3"), (&request(b"a", &[])[3..], "3"), (&request(b"a", &[]), "14")]
    {
        assert_eq!(call(&service, message).await, Err(code.to_owned()));
    }
    assert!(call(&service, &[0xff; 9]).await.is_err());
}

#[tokio::test]
async fn bad_json_is_400_with_the_cause() {
    let service = service(DAILY, "");
    let one = descriptor("k=a");
    for (request, words) in [
        (json!({ "descriptors": [one] }), "needs a domain"),
        (json!({ "domain": "d", "descriptors": vec![&one; 1001] }), "1000 descriptors"),
        (json!({ "domain": "d", "descriptor": [one] }), "unknown field"),
        (json!({ "domain": "d", "descriptors": [one], "hitsAddend": -1 }), "whole number"),
        (json!({ "domain": "d", "descriptors": [{ "limit": { "unit": "EON" } }] }), "no known unit"),
        (
            json!({ "domain": "d", "descriptors": [{ "limit": { "unit": "YEAR", "unitMultiplier": u32::MAX } }] }),
            "366",
        ),
        (json!("x".repeat(2 << 20)), "1 MiB"),
    ] {
        let reply = post(&service, request).await;
        assert!(reply.status == 400 && reply.body.contains(words), "{reply:?}");
    }
    assert_eq!(service.site.send("POST /json", &[], "[".repeat(100_000)).await.status, 400);
}

#[tokio::test]
async fn health_is_served_until_a_stop_is_announced() {
    let files = [("weir.toml", super::SECTION), ("rules/d.yaml", &super::yaml(DAILY))];
    let service = Gateway::in_folder(crate::folder_with(&files), |command| {
        command.args(["--drain-delay", "1h"]);
    });
    let channel =
        Channel::from_shared(format!("http://{}", service.site.address)).unwrap().connect().await.unwrap();
    let health = async || {
        let check = async |name: &str| {
            let request = HealthCheckRequest { service: name.to_owned() };
            HealthClient::new(channel.clone()).check(request).await.unwrap().into_inner().status
        };
        (check("").await, check("ratelimit").await, service.site.get("/healthcheck").await.status)
    };
    assert_eq!(health().await, (1, 1, 200));
    service.process.signal("TERM");
    service.logs("stopping", 1).await;
    assert_eq!(health().await, (2, 2, 503));
}

/// The store's own deadline is longer than any test waits, so only the call's can end this.
#[tokio::test]
async fn a_slow_redis_does_not_outlast_the_calls_own_timeout() {
    let redis = weir_tests::Redis::start();
    let service = service(DAILY, &format!("[store]\nurl = '{}'\ntimeout = '1h'", redis.url()));
    call(&service, &request(b"a", &[])).await.unwrap();
    redis.process.signal("STOP");
    let line = "POST /envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    let message = request(b"a", &[]);
    let body = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let site = Site::http2(service.site.address);
    let response = site.open(line, &["content-type: application/grpc", "grpc-timeout: 20m"], body);
    let response = tokio::time::timeout(weir_tests::PATIENCE, response).await.unwrap();
    assert_eq!(response.into_body().collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
}
