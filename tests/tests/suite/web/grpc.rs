use tonic::{
    Code, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::{
    ServingStatus,
    pb::{HealthCheckRequest, health_client::HealthClient},
    server::{HealthReporter, health_reporter},
};
use tower_weir::{FailurePolicy, Key, Limit, Quota, RateLimitLayer, Rules};
use weir_tests::{patient, web::call};

use super::{Bench, rule};
use crate::outages::without_redis;

async fn start(layer: RateLimitLayer) -> (HealthReporter, HealthClient<Channel>) {
    let (reporter, health) = health_reporter();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().layer(layer).add_service(health).serve_with_incoming(incoming));
    (reporter, HealthClient::new(Channel::from_shared(url).unwrap().connect().await.unwrap()))
}

fn code_and_pushback(status: &Status) -> (Code, &str) {
    (status.code(), status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap())
}

#[tokio::test]
async fn methods_have_their_own_limits_and_a_stream_counts_once() {
    let bench = Bench::new();
    let rules = Rules::builder()
        .route("/grpc.health.v1.Health/Check", rule("check é", 2))
        .route("/grpc.health.v1.Health/Watch", rule("watch", 2));
    let (reporter, mut client) = start(bench.layer(rules.build().unwrap())).await;
    for left in ["1", "0"] {
        assert_eq!(
            client
                .check(HealthCheckRequest::default())
                .await
                .unwrap()
                .metadata()
                .get("ratelimit-remaining")
                .unwrap(),
            left
        );
    }
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(code_and_pushback(&status), (Code::ResourceExhausted, "60000"));
    assert!(status.message().contains("check é"));

    let mut stream = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    for next in [ServingStatus::NotServing, ServingStatus::Serving].repeat(5) {
        stream.message().await.unwrap().unwrap();
        reporter.set_service_status("", next).await;
    }
    let watch = Limit::new("watch", Quota::per_minute(2));
    assert_eq!(bench.limiter.peek(&watch, &Key::ip([127, 0, 0, 1])).await.unwrap().remaining(), 1);
}

#[tokio::test]
async fn statuses_are_counted_by_their_http_equivalent() {
    let bench = Bench::new();
    let (_reporter, mut client) =
        start(bench.layer(rule("misses", 1).count_statuses([http::StatusCode::NOT_FOUND]))).await;
    for (service, code) in
        [("", Code::Ok), ("", Code::Ok), ("absent", Code::NotFound), ("", Code::ResourceExhausted)]
    {
        let result = client.check(HealthCheckRequest { service: service.to_owned() }).await;
        assert_eq!(result.map_or_else(|status| status.code(), |_| Code::Ok), code);
    }
}

#[tokio::test]
async fn failing_closed_is_unavailable() {
    let layer =
        RateLimitLayer::new(without_redis(patient().on_failure(FailurePolicy::Closed)), rule("api", 1));
    let status = start(layer).await.1.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(code_and_pushback(&status), (Code::Unavailable, "1000"));
}

#[tokio::test]
async fn a_denial_converts_into_a_status() {
    let bench = Bench::new();
    let denied =
        bench.limiter.check(&Limit::new("none", Quota::per_day(0)), &Key::global()).await.unwrap_err();
    assert_eq!(code_and_pushback(&denied.into()), (Code::ResourceExhausted, "-1"));
}

#[tokio::test]
async fn a_client_is_not_told_to_wait_past_its_deadline_or_for_very_long() {
    let cases = [
        (60, "grpc-timeout: 61S", "60000"),
        (60, "grpc-timeout: 59999m", "-1"),
        (3600, "te: trailers", "-1"),
    ];
    for (seconds, header, pushback) in cases {
        let quota = Quota::new(1, std::time::Duration::from_secs(seconds)).unwrap();
        let app = super::in_memory(tower_weir::Rule::new("api", quota));
        let send = async || call(&app, "POST /", &["content-type: application/grpc", header]).await;
        send().await;
        assert_eq!(send().await.header("grpc-retry-pushback-ms"), pushback, "{header}");
    }
}

#[tokio::test]
async fn a_status_in_the_trailers_decides_and_a_call_without_one_stays_charged() {
    use axum::{Router, body::Body};
    use http_body_util::{BodyExt, Empty};

    for (code, reached) in [(Some("16"), 5), (Some("0"), 50), (None, 5)] {
        let upstream = async move || {
            let trailers = code.map(|code| {
                Ok([("grpc-status".parse().unwrap(), code.parse().unwrap())].into_iter().collect())
            });
            let body = Empty::<bytes::Bytes>::new().with_trailers(async move { trailers });
            ([("content-type", "application/grpc")], Body::new(body))
        };
        let bench = Bench::new();
        let guesses = rule("guesses", 5).count_statuses([http::StatusCode::UNAUTHORIZED]);
        let app = Router::new().fallback(upstream).layer(bench.layer(guesses));
        let mut count = 0;
        for _ in 0..50 {
            let reply = call(&app, "POST /", &["content-type: application/grpc"]).await;
            count += usize::from(reply.header("grpc-status").is_empty());
        }
        assert_eq!(count, reached, "{code:?}");
    }
}
