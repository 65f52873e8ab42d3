//! Every reason for which something goes uncounted raises its metric, is logged, and shows in `health`.

use std::collections::BTreeSet;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{Key, KeyBy, Limiter, Mode, RateLimitLayer, Rules};
use weir_tests::{Fault, Logs, Redis, Relay, free_port, patient, until, web::call};

use super::{hasty, limit};
use crate::{
    limiter::{burst, key},
    web::{echo, rule},
};

/// The first column of the manual's table.
fn documented() -> BTreeSet<&'static str> {
    let (_, section) =
        include_str!("../../../../docs/reference/monitoring.md").split_once("\n| `reason` |").unwrap();
    let rows = section.lines().skip(2).take_while(|line| line.starts_with('|'));
    rows.map(|row| row.split('`').nth(1).unwrap()).collect()
}

fn short() -> tower_weir::Limit {
    limit().with_quota(tower_weir::Quota::per_minute(10))
}

async fn through_layer(rules: impl Into<Rules>, requests: usize) -> Limiter {
    let limiter = Limiter::in_memory();
    let app = echo().layer(RateLimitLayer::new(limiter.clone(), rules));
    for _ in 0..requests {
        assert_eq!(call(&app, "/", &[]).await.status, 200);
    }
    limiter
}

/// Makes a request pass uncounted, or a count go missing, for this reason.
async fn provoke(reason: &str) -> Limiter {
    let mut redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let mut limiter = patient().redis(relay.url()).unwrap();
    match reason {
        "connection" => redis.process.kill(),
        "unknown_domain" => {
            tower_weir::internal::unknown_domain(&limiter, "edge");
            return limiter;
        }
        "cost_missing" => {
            tower_weir::internal::cost_missing(&limiter.check(&short(), &key()).await.unwrap(), "no header");
            return limiter;
        }
        "timeout" => {
            relay.set(Fault::Silence);
            limiter = hasty(relay.url());
            let kind = async || limiter.check(&short(), &key()).await.unwrap().store_error().unwrap().kind();
            until("Redis is to blame", async || kind().await == tower_weir::StoreErrorKind::Timeout).await;
        }
        "auth" => redis.run("CONFIG SET requirepass secret"),
        "read_only" => redis.run(&format!("REPLICAOF 127.0.0.1 {}", free_port())),
        "out_of_memory" => redis.run("CONFIG SET maxmemory 1"),
        "server" => redis.run("CONFIG SET min-replicas-to-write 1"),
        "bad_key" => redis.run("SET rl:v1:{id:alice}:traffic:sw86400000 other"),
        "overloaded" => {
            limiter = patient().queue_capacity(1).redis(redis.url()).unwrap();
            burst(&limiter, &short(), &key(), 3).await;
        }
        "settlement_lost" => {
            let reservation = limiter.reserve(&limit(), &key(), 1).await.unwrap();
            relay.set(Fault::Cut);
            reservation.settle(2);
            limiter.flush().await;
            relay.set(Fault::None);
        }
        "store_lost" => {
            limiter.check(&limit(), &key()).await.unwrap();
            super::loss::is_marked(&redis).await;
            redis.run("FLUSHALL");
            until("it is noticed", async || !limiter.health().is_ok()).await;
        }
        "invalid" => {
            let charge =
                tower_weir::Charge::new(&limit().with_quota(tower_weir::Quota::per_month(1)), &key());
            limiter.record([charge.made_at(std::time::UNIX_EPOCH)]).await.unwrap_err();
        }
        "evicted" => {
            limiter = Limiter::builder().max_memory(8 << 20).in_memory();
            let limit = limit();
            for n in 0..100_000 {
                limiter.check(&limit, &Key::id(n)).await.unwrap();
            }
        }
        "lookup" => return through_layer(rule("api", 1).quota_async_fn(|_| async { Err("down") }), 1).await,
        "shadow_dropped" => {
            let never = KeyBy::from_async_fn(|_| std::future::pending::<std::io::Result<Option<Key>>>());
            return through_layer(
                rule("trial", 1).key(never).lookup_timeout(weir_tests::PATIENCE).mode(Mode::Shadow),
                4100,
            )
            .await;
        }
        "no_limits" => return through_layer(Rules::builder().build().unwrap(), 1).await,
        other => panic!("the manual lists {other}, which no test provokes"),
    }
    // A longer quota would leave pending usage, whose loss is logged when the limiter is dropped.
    let limit =
        if reason == "bad_key" { limit().on_failure(tower_weir::FailurePolicy::Open) } else { short() };
    assert!(limiter.check(&limit, &key()).await.is_ok());
    limiter
}

#[tokio::test]
async fn each_reason_in_the_manual_is_measured_logged_and_shown_in_health() {
    for reason in documented() {
        let (recorder, logs) = (PrometheusBuilder::new().build_recorder(), Logs::capture());
        let _guard = metrics::set_default_local_recorder(&recorder);
        let health = provoke(reason).await.health();

        let (text, series) =
            (recorder.handle().render(), format!("weir_uncounted_total{{reason=\"{reason}\"}} "));
        let count = text.lines().find_map(|line| line.strip_prefix(&series)?.parse::<u64>().ok());
        assert!(count > Some(0), "{reason}: {text}");
        let level = if reason == "store_lost" { "ERROR" } else { "WARN" };
        let is_its_warning =
            |line: &&str| line.contains(level) && line.contains(&format!("reason=\"{reason}\""));
        assert_eq!(logs.text().lines().filter(is_its_warning).count(), 1, "{reason}: {}", logs.text());
        assert!(
            !health.is_ok() && health.problems().iter().any(|problem| problem.reason() == reason),
            "{reason}"
        );
    }
}

#[test]
fn the_manual_lists_every_reason_and_each_series_starts_at_zero() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let _layer = RateLimitLayer::new(Limiter::in_memory(), rule("api", 1).key(KeyBy::bearer()));
    let text = recorder.handle().render();
    let at_zero = |line| str::strip_prefix(line, "weir_uncounted_total{reason=\"")?.strip_suffix("\"} 0");
    assert_eq!(BTreeSet::from_iter(text.lines().filter_map(at_zero)), documented());
    for series in [
        r#"weir_store_errors_total{kind="auth"} 0"#,
        r#"weir_decisions_total{limit="api",mode="enforce",outcome="failed_open"} 0"#,
        r#"weir_key_fallbacks_total{limit="api"} 0"#,
        "weir_settlements_lost_total 0",
    ] {
        assert!(text.contains(series), "{series} is not in\n{text}");
    }
    assert_eq!(text.matches("# HELP").count(), text.matches("# TYPE").count(), "{text}");
}
