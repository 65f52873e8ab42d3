//! Mistakes in how an application is put together. Each gets words that name the fix.

use std::net::SocketAddr;

use axum::{Extension, Router, extract::connect_info::MockConnectInfo};
use tower::ServiceExt;
use tower_weir::{
    Algorithm, Allowed, Charge, Key, KeyBy, Limit, Limiter, Quota, RateLimitLayer, Rule, Rules,
};
use weir_tests::{
    Logs,
    web::{Reply, call, request},
};

use super::{echo, rule, statuses};

#[derive(Clone)]
struct Customer;

fn by_customer() -> Rule {
    rule("plan", 100).key(KeyBy::extension(|_: &Customer| Key::global()))
}

#[tokio::test]
async fn a_layer_outside_the_one_that_authenticates() {
    let (logs, layer) = (Logs::capture(), || RateLimitLayer::new(Limiter::in_memory(), by_customer()));
    statuses(&echo().layer(layer()).layer(Extension(Customer)), &["/"; 20], &[]).await;
    assert_eq!(logs.text(), "");
    statuses(&echo().layer(Extension(Customer)).layer(layer()), &["/"; 20], &[]).await;
    assert_eq!([logs.count("wiring::Customer"), logs.count("order of the layers")], [1, 1]);
}

#[tokio::test]
async fn a_reservation_under_a_mistyped_name() {
    let rules =
        Rules::builder().rule(rule("plan", 9)).route("/other", rule("elsewhere", 9)).exempt_paths(["/free"]);
    let app = Router::new()
        .fallback(async |Extension(allowed): Extension<Allowed>, uri: http::Uri| {
            allowed.reservation(uri.query().unwrap()).refund()
        })
        .layer(RateLimitLayer::new(Limiter::in_memory(), rules.build().unwrap()));
    let logs = Logs::capture();
    statuses(&app, &["/?plan", "/?elsewhere", "/free?plan"], &[]).await;
    let unlimited = Charge::new(&Limit::new("free", Quota::unlimited()), &Key::global());
    Limiter::in_memory().check_all([unlimited]).await.unwrap().reservation("free").refund();
    assert_eq!(logs.text(), "");

    statuses(&app, &["/?plna"; 3], &[]).await;
    assert_eq!(logs.count(r#"no limit is named "plna", so its reservation settles nothing; the limits are "plan", "elsewhere""#), 1);
}

#[test]
fn new_rules_under_which_every_key_starts_afresh() {
    let (logs, layer) = (Logs::capture(), RateLimitLayer::new(Limiter::in_memory(), rule("api", 5)));
    let fixed = Quota::per_hour(9).with_algorithm(Algorithm::FixedWindow).unwrap();
    let changes = [
        (rule("api", 9), 0),
        (Rule::new("api", Quota::per_hour(9)), 1),
        (Rule::new("api", fixed), 2),
        (rule("new", 9), 2),
    ];
    for (rule, warnings) in changes {
        layer.set_rules(rule);
        assert_eq!(logs.count("every key starts afresh"), warnings);
    }
    assert_eq!(logs.count(r#"from "9/h" to "9/h fixed-window""#), 1);
}

#[tokio::test]
async fn mock_connect_info_on_the_wrong_side_of_the_layer() {
    let (logs, mock) = (Logs::capture(), MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    let layer = || RateLimitLayer::new(Limiter::in_memory(), rule("api", 1));
    let send = async |app: Router| Reply::read(app.oneshot(request("/", &[])).await.unwrap()).await;
    assert_eq!(send(echo().layer(layer()).layer(mock)).await.status, 200);
    let reply = send(echo().layer(mock).layer(layer())).await;
    assert!(
        reply.status == 500 && reply.body.contains("MockConnectInfo") && logs.count("MockConnectInfo") == 1
    );
}

#[tokio::test]
async fn the_metrics_crate_that_is_re_exported_is_the_one_that_records() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = tower_weir::metrics::set_default_local_recorder(&recorder);
    call(&super::in_memory(rule("api", 1)), "/", &[]).await;
    assert!(recorder.handle().render().contains(r#"outcome="allowed"} 1"#));
}

#[tokio::test]
async fn a_handler_that_takes_an_admission_outside_the_layer() {
    let handler = axum::routing::get(async |allowed: Allowed| format!("{:?}", allowed.remaining()));
    let layer = RateLimitLayer::new(Limiter::in_memory(), rule("api", 2));
    let app = Router::new().route("/inside", handler.clone()).layer(layer).route("/outside", handler);
    assert_eq!(call(&app, "/inside", &[]).await.body, "Some(1)");
    assert!(call(&app, "/outside", &[]).await.body.contains("add the layer after the route"));
}
