//! The span around a request's wait for Redis.

use tower_weir::{Charge, Key, Limit, Limiter, Quota};
use tracing::{Instrument, info_span};
use tracing_subscriber::fmt::format::FmtSpan;
use weir_tests::{Logs, Redis};

#[tokio::test]
async fn a_wait_for_redis_is_one_span_in_the_callers_and_names_no_key() {
    let redis = Redis::start();
    let logs = Logs::capture();
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_env_filter("info,tower_weir::redis=debug")
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(Logs::writer);
    let _default = tracing::subscriber::set_default(subscriber.finish());
    let limits = ["burst", "daily"].map(|name| Limit::new(name, Quota::per_day(5)));
    let charges = || limits.iter().map(|limit| Charge::new(limit, &Key::id("alice")));

    Limiter::in_memory().check_all(charges()).await.unwrap();
    assert_eq!(logs.count("rate_limit"), 0);

    redis.limiter().check_all(charges()).instrument(info_span!("request")).await.unwrap();
    assert_eq!(logs.count("rate_limit"), 1, "{}", logs.text());
    assert_eq!(
        logs.count(r#"request:rate_limit{limits="burst,daily" otel.kind="client"}"#),
        1,
        "{}",
        logs.text()
    );
    assert_eq!(logs.count("alice"), 0);
}
