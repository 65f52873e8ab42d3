//! Requests that a server may read in another way than they look.

use http::Method;
use tower_weir::{Mode, Route, Rules};
use weir_tests::{
    Logs,
    web::{call, explain},
};

use super::{budget, in_memory, rule};

#[tokio::test]
async fn a_method_is_read_in_every_way_that_servers_read_it() {
    let app = || {
        let deletes = Route::any().methods([Method::DELETE]).replaces(["default"]);
        in_memory(
            Rules::builder().rule(rule("default", 5)).route(deletes, rule("deletes", 2)).build().unwrap(),
        )
    };
    for header in
        ["x-http-method-override: DELETE", "x-http-method: delete", "x-method-override: GET, DELETE"]
    {
        assert_eq!(budget(&app(), "POST /", &[header]).await, 2, "{header}");
    }
    assert_eq!(budget(&app(), "POST /?a=1&_method=DELETE", &[]).await, 2);
    assert_eq!(budget(&app(), "POST /", &["x-http-method-override: PUT"]).await, 5);
}

#[tokio::test]
async fn an_override_cannot_claim_a_looser_limit_or_an_exemption() {
    let reads = Route::any().methods([Method::GET]).replaces(["default"]);
    let rules = || {
        Rules::builder().exempt_preflights().rule(rule("default", 2)).route(reads.clone(), rule("reads", 9))
    };
    assert_eq!(
        budget(&in_memory(rules().build().unwrap()), "POST /", &["x-http-method-override: GET"]).await,
        2
    );
    let preflight = ["origin: a", "access-control-request-method: PUT", "x-http-method-override: POST"];
    assert_eq!(budget(&in_memory(rules().build().unwrap()), "OPTIONS /", &preflight).await, 2);
}

#[tokio::test]
async fn a_path_that_is_not_ascii_is_exempt_as_a_request_carries_it() {
    let rules = Rules::builder().exempt_paths(["/é"]).rule(rule("api", 1)).build().unwrap();
    for path in ["/%C3%A9", "/%c3%a9", "/é"] {
        assert!(explain(&rules, &format!("GET {path}")).starts_with("exempt"), "{path}");
        assert_eq!(budget(&in_memory(rules.clone()), path, &[]).await, 50, "{path}");
    }
}

#[tokio::test]
async fn only_a_real_grpc_call_is_denied_with_a_200() {
    let app = in_memory(rule("closed", 0));
    let cases = [
        ("GET /", "application/grpc", 429),
        ("POST /", "application/grpcish", 429),
        ("POST /", "application/grpc+proto", 200),
        ("POST /", "application/grpc-web-text", 200),
    ];
    for (line, content_type, status) in cases {
        assert_eq!(call(&app, line, &[&format!("content-type: {content_type}")]).await.status, status);
    }
}

#[tokio::test]
async fn a_shadow_rule_replaces_shadow_rules_and_no_others() {
    let files = Route::paths(["/files"]).replaces(["trial", "enforced"]);
    let rules = Rules::builder()
        .rule(rule("trial", 1).mode(Mode::Shadow))
        .rule(rule("enforced", 5))
        .route(files, rule("files", 100).mode(Mode::Shadow));
    let (app, logs) = (in_memory(rules.build().unwrap()), Logs::capture());
    assert_eq!(budget(&app, "/files", &[]).await, 5);
    assert_eq!(logs.count("would have denied"), 0);
}
