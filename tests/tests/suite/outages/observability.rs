use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{Charge, FailurePolicy, Limit, Quota, StoreErrorKind};
use weir_tests::{Logs, Redis, until};

use super::{Traffic, hasty, is_exact};
use crate::limiter::{burst, key};

#[tokio::test]
async fn an_outage_logs_once_at_its_start_and_once_at_its_end() {
    let (logs, mut redis) = (Logs::capture(), Redis::start());
    let traffic = Traffic::running(&redis.limiter()).await;
    redis.process.kill();
    for _ in 0..40 {
        traffic.fails_with(&[StoreErrorKind::Connection]).await;
    }
    redis.restart();
    traffic.recovers().await;
    assert_eq!(
        [logs.count("Redis is unavailable"), logs.count("available again")],
        [1, 1],
        "{}",
        logs.text()
    );
    assert!(logs.text().lines().count() <= 4, "{}", logs.text());
}

#[tokio::test]
async fn eviction_is_warned_of_once() {
    let logs = Logs::capture();
    for safe in ["maxmemory 100mb", "maxmemory-policy allkeys-lru", "user default on nopass ~* +@all -info"] {
        let redis = Redis::with(safe);
        is_exact(&hasty(redis.url())).await;
    }
    assert_eq!(logs.count("evict"), 0);

    let mut redis = Redis::with("maxmemory 100mb\nmaxmemory-policy volatile-lru");
    let limiter = hasty(redis.url());
    is_exact(&limiter).await;
    until("it warns", async || logs.count("volatile-lru") == 1).await;
    redis.restart();
    is_exact(&limiter).await;
    assert_eq!(logs.count("may evict"), 1);
}

#[tokio::test]
async fn metrics_count_every_request_and_name_no_identity() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let mut redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("api", Quota::per_day(2)));
    burst(&limiter, &limit, &key(), 5).await;
    burst(&limiter, &limit, &key(), 5).await;
    redis.process.kill();
    for policy in [FailurePolicy::Open, FailurePolicy::Closed, FailurePolicy::Local] {
        for _ in 0..3 {
            let charge =
                Charge::new(&limit.clone().on_failure(policy), &tower_weir::Key::id("alice2")).cost(2);
            let _ = limiter.check_all([charge]).await;
        }
    }

    let text = recorder.handle().render();
    let outcomes = [
        ("allowed", 2),
        ("denied", 8),
        ("failed_open", 3),
        ("failed_closed", 3),
        ("allowed_locally", 1),
        ("denied_locally", 2),
    ];
    let decisions = outcomes.map(|(outcome, n)| {
        format!(r#"weir_decisions_total{{limit="api",mode="enforce",outcome="{outcome}"}} {n}"#)
    });
    let others = [
        r#"weir_store_errors_total{kind="connection"} 9"#.to_owned(),
        format!(r#"weir_breaker_open{{server="127.0.0.1:{}"}} 1"#, redis.port),
    ];
    for line in decisions.iter().chain(&others) {
        assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
    }
    assert!(text.contains("weir_redis_call_seconds_count") && text.contains("weir_redis_batch_size_count"));
    assert!(!text.contains("alice"));

    redis.restart();
    is_exact(&limiter).await;
    let other = Limit::new("other", Quota::per_day(0));
    assert!(limiter.check_all([&limit, &other].map(|limit| Charge::new(limit, &key()))).await.is_err());
    let text = recorder.handle().render();
    assert!(text.contains(&format!(r#"weir_breaker_open{{server="127.0.0.1:{}"}} 0"#, redis.port)), "{text}");
    assert!(text.contains(r#"limit="api",mode="enforce",outcome="not_charged"} 1"#), "{text}");
}
