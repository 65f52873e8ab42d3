//! Keys and quotas that a rule fails to find.

use http::{HeaderName, header::AUTHORIZATION};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{Key, KeyBy, Limit, MissingKey, Quota};
use weir_tests::{Logs, web::call};

use super::{Bench, budget, in_memory, rule, statuses};

#[tokio::test]
async fn a_key_that_no_request_has_is_warned_of_and_counted() {
    for (missing_key, result) in [(MissingKey::Ip, "counted by address"), (MissingKey::Skip, "not limited")] {
        let (recorder, logs) = (PrometheusBuilder::new().build_recorder(), Logs::capture());
        let _guard = metrics::set_default_local_recorder(&recorder);
        let key = KeyBy::header(HeaderName::from_static("x-devise-id"));
        let app = in_memory(rule("devices", 100).key(key).missing_key(missing_key));
        statuses(&app, &["/"; 25], &["x-device-id: 7"]).await;
        assert_eq!([logs.count(result), logs.count("did you mean \"header:x-device-id\"")], [1, 1]);
        assert!(recorder.handle().render().contains("weir_key_fallbacks_total{limit=\"devices\"} 25\n"));
    }
}

#[tokio::test]
async fn a_key_that_some_requests_have_is_not() {
    let (app, logs) = (in_memory(rule("api", 100).key(KeyBy::bearer())), Logs::capture());
    statuses(&app, &["/"; 5], &[]).await;
    call(&app, "/", &["authorization: Bearer k"]).await;
    statuses(&app, &["/"; 25], &[]).await;
    assert_eq!(logs.text(), "");
}

#[tokio::test]
async fn every_spelling_of_a_scheme_has_the_budget_of_the_usual_one() {
    let bench = Bench::new();
    let app = bench.app(rule("api", 9).key(KeyBy::header(AUTHORIZATION)));
    for value in ["Bearer k", "bearer k", "BEARER  k", "Bearer K"] {
        call(&app, "/", &[&format!("authorization: {value}")]).await;
    }
    let usage = bench.limiter.peek(&Limit::new("api", Quota::per_minute(9)), &Key::secret("Bearer k")).await;
    assert_eq!(usage.unwrap().remaining(), 6);
}

#[tokio::test]
async fn a_failed_quota_lookup_is_logged_and_can_fall_back_on_the_rules_quota() {
    let failing = || rule("api", 2).quota_async_fn(|_| async { Err("the plans are unavailable") });
    for (rule, admitted) in [
        (failing().on_failure(tower_weir::FailurePolicy::Open), 50),
        (failing(), 2),
        (failing().fall_back_on_own_quota(), 2),
    ] {
        let (bench, logs) = (Bench::new(), Logs::capture());
        assert_eq!(budget(&bench.app(rule), "/", &[]).await, admitted);
        assert_eq!([logs.count("WARN"), logs.count("the plans are unavailable")], [1, 1], "{}", logs.text());
    }
}

#[tokio::test]
async fn a_predicate_that_accepts_no_status_counts_none() {
    assert_eq!(budget(&in_memory(rule("api", 1).count_statuses_if(|_| false)), "/", &[]).await, 50);
}

#[test]
fn a_replay_stays_out_of_the_applications_metrics() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let mut replay = tower_weir::replay::Replay::new(rule("api", 1).key(KeyBy::global()));
    let request = http::Request::new(()).into_parts().0;
    assert_eq!([(); 2].map(|()| replay.request(std::time::UNIX_EPOCH, &request, None)), [true, false]);
    assert_eq!(recorder.handle().render().trim(), "");
}
