use axum::{Router, routing::get};
use futures_util::future::join_all;
use http::Method;
use tower_weir::{KeyBy, MissingKey, Mode, Route, Rules};
use weir_tests::web::{Site, call, call_from, serve};

use super::{Bench, budget, echo, rule, statuses};
use crate::limiter::says;

#[tokio::test]
async fn a_layer_can_sit_on_one_route_or_a_nested_router() {
    let bench = Bench::new();
    let nested = Rules::builder().route("/users/{id}", rule("users", 1)).build().unwrap();
    let app = Router::new()
        .route("/search", get("").post("").layer(bench.layer(rule("search", 2))))
        .nest("/v1", Router::new().route("/users/{id}", get("")).layer(bench.layer(nested)))
        .route("/free", get(""));
    let lines = ["/search", "POST /search", "/search", "/v1/users/1", "/v1/users/2", "/free"];
    assert_eq!(statuses(&app, &lines, &[]).await, [200, 200, 429, 200, 429, 200]);
}

#[tokio::test]
async fn overlapping_patterns_all_apply_and_a_rule_is_charged_once() {
    let bench = Bench::new();
    let patterns = [
        vec!["/users/{id}"],
        vec!["/users/me"],
        vec!["/{*all}", "/users/{*rest}"],
        vec!["/{kind}/me"],
        vec!["/posts"],
    ];
    let rules = (1..).zip(patterns).fold(Rules::builder(), |rules, (n, paths)| {
        rules.route(Route::paths(paths), rule(&n.to_string(), n))
    });
    let reply = call(&bench.app(rules.build().unwrap()), "/users/me", &[]).await;
    assert_eq!((reply.status, reply.header("ratelimit-policy")), (200, "1;w=60, 2;w=60, 3;w=60, 4;w=60"));
}

#[tokio::test]
async fn methods_select_and_get_covers_head() {
    let bench = Bench::new();
    let app = bench
        .app(Rules::builder().route(Route::any().methods([Method::GET]), rule("reads", 0)).build().unwrap());
    assert_eq!(statuses(&app, &["GET /", "HEAD /", "get /", "POST /"], &[]).await, [429, 429, 429, 200]);
}

#[tokio::test]
async fn only_a_rule_that_is_enforced_and_not_skipped_replaces() {
    let bench = Bench::new();
    let keyed = || rule("keyed", 5).key(KeyBy::query("key")).missing_key(MissingKey::Skip);
    let cases = [
        (keyed(), "/?key=1", 5),
        (keyed(), "/", 2),
        (keyed().mode(Mode::Shadow), "/?key=2", 2),
        (keyed().mode(Mode::Off), "/?key=3", 2),
        (keyed().skip_if(|_| true), "/?key=4", 2),
        (tower_weir::Rule::new("free", tower_weir::Quota::unlimited()), "/", 50),
    ];
    for (n, (replacer, line, expected)) in cases.into_iter().enumerate() {
        let default = format!("default-{n}");
        let rules =
            Rules::builder().route(Route::any().replaces([&default]), replacer).rule(rule(&default, 2));
        assert_eq!(budget(&bench.app(rules.build().unwrap()), line, &[]).await, expected, "case {n}");
    }
    let strict = rule("strict", 1).key(KeyBy::bearer()).missing_key(MissingKey::Reject);
    let rules =
        Rules::builder().rule(strict).route(Route::paths(["/login"]).replaces(["strict"]), rule("login", 1));
    assert_eq!(statuses(&bench.app(rules.build().unwrap()), &["/login", "/"], &[]).await, [200, 400]);
}

#[tokio::test]
async fn exempt_requests_never_touch_redis() {
    let bench = Bench::new();
    let rules = Rules::builder()
        .rule(rule("all", 0))
        .exempt_paths(["/healthz"])
        .exempt_ips(["192.0.2.0/24"])
        .exempt_preflights()
        .exempt_if(|request| request.extensions.get::<u8>().is_some());
    let app = bench.app(rules.build().unwrap());
    let preflight = ["origin: https://shop.example", "access-control-request-method: PUT"];
    assert_eq!(call(&app, "/healthz", &[]).await.status, 200);
    assert_eq!(call_from(&app, "::ffff:192.0.2.9", "/", &[]).await.status, 200);
    assert_eq!(call(&app, "OPTIONS /", &preflight).await.status, 200);
    assert_eq!(call(&app.clone().layer(axum::Extension(1_u8)), "/", &[]).await.status, 200);
    assert_eq!(bench.redis.script_calls(), 0);

    assert_eq!(call(&app, "OPTIONS /", &preflight[..1]).await.status, 429);
    assert_eq!(call(&app, "PUT /", &preflight).await.status, 429);
    assert_eq!(call(&app, "/", &["x-forwarded-for: 192.0.2.9"]).await.status, 429);
}

#[test]
fn rules_that_contradict_themselves_are_refused() {
    let replacing = |name| Route::any().replaces([name]);
    says(Rules::builder().rule(rule("a", 1)).rule(rule("a", 2)).build(), &["two limits", "\"a\""]);
    says(
        Rules::builder().rule(rule("default", 1)).route(replacing("defualt"), rule("b", 1)).build(),
        &["did you mean \"default\""],
    );
    says(Rules::builder().route(replacing("a"), rule("a", 1)).build(), &["replaces itself"]);
    let circle = Rules::builder().route(replacing("b"), rule("a", 1)).route(replacing("c"), rule("b", 1));
    says(circle.route(replacing("b"), rule("c", 1)).build(), &["\"b\" replaces itself"]);
    says(Rules::builder().route(Route::paths([""; 0]), rule("a", 1)).build(), &["empty list"]);
    let diamond = Rules::builder()
        .route(Route::any().replaces(["b", "c"]), rule("a", 1))
        .route(replacing("c"), rule("b", 1));
    assert!(diamond.rule(rule("c", 1)).build().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_are_swapped_under_load_without_losing_counts_or_requests() {
    let bench = Bench::new();
    let layer = bench.layer(rule("api", 300));
    let sites = [Site::new(serve(echo().layer(layer.clone())).await)];
    let swaps = async {
        loop {
            layer.set_rules(
                Rules::builder().rule(rule("other", 100_000)).rule(rule("api", 300)).build().unwrap(),
            );
            tokio::task::yield_now().await;
            layer.set_rules(rule("api", 300));
        }
    };
    tokio::select! { admitted = weir_tests::web::admitted(&sites, 1000) => assert_eq!(admitted, 300), () = swaps => {} }
    layer.set_rules(rule("api", 302));
    let replies = join_all((0..5).map(|_| sites[0].get("/"))).await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 2);
}

#[tokio::test]
async fn a_key_that_is_missing_is_looked_for_once() {
    let calls = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = calls.clone();
    let finder = tower_weir::KeyBy::from_fn(move |_| {
        counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        None
    });
    assert_eq!(call(&super::in_memory(rule("api", 1).key(finder)), "/", &[]).await.status, 200);
    assert_eq!(calls.load(std::sync::atomic::Ordering::SeqCst), 1);
}

#[tokio::test]
async fn what_a_removed_override_admitted_is_no_debt() {
    let bench = Bench::new();
    let usual =
        || tower_weir::Rule::new("api", "1/10min burst 5".parse().unwrap()).key(tower_weir::KeyBy::bearer());
    let key = tower_weir::Key::secret("k");
    for limiter in bench.redis.both_stores(&bench.clock) {
        let raised = usual().quota_for(key.clone(), "1/10min burst 200".parse().unwrap());
        limiter.reserve(raised.limit(), &key, 150).await.unwrap().settle(150);
        tower_weir::RateLimitLayer::new(limiter.clone(), raised).set_rules(usual());
        let denied = limiter.check(usual().limit(), &key).await.unwrap_err();
        assert_eq!(denied.retry_after(), Some(weir_tests::ms(600_000)));
    }
}
