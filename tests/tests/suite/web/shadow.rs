use axum::{Extension, Router, routing::get};
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{
    Allowed, DecidedBy, FailurePolicy, Key, KeyBy, Limit, MissingKey, Mode, Quota, RateLimitLayer, Rule,
    Rules,
};
use weir_tests::{Logs, PATIENCE, Redis, patient, until, web::call};

use super::{Bench, budget, echo, rule};

fn client() -> Key {
    Key::ip([203, 0, 113, 7])
}

#[tokio::test]
async fn shadow_counts_logs_and_measures_but_changes_nothing() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _guard = metrics::set_default_local_recorder(&recorder);
    let bench = Bench::new();
    let shadows = [rule("tight", 2), rule("wide", 60)].map(|rule| rule.mode(Mode::Shadow));
    let app = bench.app(
        shadows
            .into_iter()
            .fold(Rules::builder().rule(rule("real", 5)), |set, rule| set.rule(rule))
            .build()
            .unwrap(),
    );
    let first = call(&app, "/", &[]).await;
    assert_eq!([first.header("ratelimit-policy"), first.header("ratelimit-remaining")], ["5;w=60", "4"]);
    assert_eq!(budget(&app, "/", &[]).await, 4);

    until("all are logged", async || logs.count("would have denied") == 49).await;
    assert!(recorder.handle().render().contains(r#"{limit="tight",mode="shadow",outcome="denied"} 49"#));
    let wide = Limit::new("wide", Quota::per_minute(60));
    assert_eq!(
        bench.limiter.peek(&wide, &client()).await.unwrap().remaining(),
        9,
        "it stands outside all-or-none"
    );
    assert_eq!(budget(&bench.app(Rule::from(wide)), "/", &[]).await, 9, "enforcing it keeps the count");
}

#[tokio::test]
async fn nothing_about_a_shadow_rule_holds_a_request_up() {
    let bench = Bench::new();
    bench.redis.process.signal("STOP");
    let shadows = [
        Rule::from(Limit::new("closed", Quota::per_day(1)).on_failure(FailurePolicy::Closed)),
        Rule::from(Limit::new("leaky", Quota::per_day(1).leaky_bucket(99).unwrap()).per_instance()),
        rule("keyless", 1).key(KeyBy::bearer()).missing_key(MissingKey::Reject),
        rule("hanging", 1).quota_async_fn(|_| std::future::pending::<std::io::Result<_>>()),
    ];
    let app = bench.app(
        shadows
            .into_iter()
            .fold(Rules::builder(), |set, rule| set.rule(rule.mode(Mode::Shadow)))
            .build()
            .unwrap(),
    );
    // Redis's deadline is 30 s, so fifty requests that waited for it could not finish.
    let statuses = tokio::time::timeout(PATIENCE, super::statuses(&app, &["/"; 50], &[])).await.unwrap();
    assert_eq!(statuses, [200; 50]);
}

#[tokio::test]
async fn a_shadow_rule_is_settled_like_any_other() {
    let (bench, tokens) = (Bench::new(), Limit::new("tokens", Quota::per_day(1000)));
    let handler = async |Extension(allowed): Extension<Allowed>| allowed.reservation("tokens").settle(7);
    let app = Router::new()
        .route("/", get(handler))
        .layer(bench.layer(Rule::from(tokens.clone()).cost(400).mode(Mode::Shadow)));
    call(&app, "/", &[]).await;
    until("it is settled", async || bench.limiter.peek(&tokens, &client()).await.unwrap().remaining() == 993)
        .await;
}

#[tokio::test]
async fn a_flood_under_a_shadow_rule_is_dropped_and_leaves_room_for_enforced_requests() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let redis = Redis::start();
    let limiter = patient().queue_capacity(100).redis(redis.url()).unwrap();
    let app = echo().layer(RateLimitLayer::new(limiter.clone(), rule("trial", 1).mode(Mode::Shadow)));

    // Nothing yields to the runtime, so all that is queued stays queued.
    for _ in 0..5000 {
        assert_eq!(call(&app, "/", &[]).now_or_never().unwrap().status, 200);
    }
    let enforced = limiter.check(&Limit::new("real", Quota::per_day(1)), &client()).await.unwrap();
    assert_eq!(enforced.decided_by(), DecidedBy::Redis);
    let metrics = recorder.handle().render();
    assert!(metrics.contains(r#"{limit="trial",mode="shadow",outcome="dropped"} 904"#), "{metrics}");
}
