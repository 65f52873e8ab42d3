//! Paths that a server gives to a pattern's handler, though the pattern does not name them.

use axum::{Router, routing::get};
use tower_weir::{KeyBy, MissingKey, Route, Rules};

use super::{Bench, in_memory, rule, statuses};

#[tokio::test]
async fn they_get_the_limit_and_no_exemption_or_replacement() {
    let (patterns, named) = (["/api/{*rest}", "/login"], ["/api/a", "/login"]);
    let near = ["/api", "/api/", "/API//", "/login.json", "POST /login.any"];
    let limited = in_memory(Rules::builder().route(Route::paths(patterns), rule("api", 0)).build().unwrap());
    assert_eq!(statuses(&limited, &near, &[]).await, [429; 5]);
    assert_eq!(statuses(&limited, &["/apis", "/login.css", "/"], &[]).await, [200; 3]);

    let closed = || Rules::builder().rule(rule("default", 0));
    let replacing = closed().route(Route::paths(patterns).replaces(["default"]), rule("api", 9));
    for rules in [closed().exempt_paths(patterns), replacing] {
        let app = in_memory(rules.build().unwrap());
        assert_eq!(statuses(&app, &near, &[]).await, [429; 5]);
        assert_eq!(statuses(&app, &named, &[]).await, [200; 2]);
    }
}

#[tokio::test]
async fn inside_a_nested_router_a_pattern_may_have_the_prefix_or_not() {
    for prefix in ["", "/api"] {
        let route = Route::paths([format!("{prefix}/rooms/{{room}}")]).replaces(["default"]);
        let rules = Rules::builder()
            .rule(rule("default", 0))
            .route(route, rule("room", 1).key(KeyBy::path_parameter("room")))
            .exempt_paths([format!("{prefix}/health")]);
        let bench = Bench::new();
        let inner = Router::new().route("/{*all}", get("")).layer(bench.layer(rules.build().unwrap()));
        let lines = ["/api/rooms/a", "/api/rooms/a", "/api/rooms/b", "/api/health", "/api/other"];
        let app = Router::new().nest("/api", inner);
        assert_eq!(statuses(&app, &lines, &[]).await, [200, 429, 200, 200, 429], "{prefix}");
    }
}

#[tokio::test]
async fn a_parameter_is_found_in_them_too() {
    let by = |name: &str| rule("api", 1).key(KeyBy::path_parameter(name)).missing_key(MissingKey::Reject);
    let app = |pattern: &str, name| in_memory(Rules::builder().route(pattern, by(name)).build().unwrap());
    let lines = ["/rooms/a/messages", "POST /rooms/a/messages.json"];
    assert_eq!(statuses(&app("/rooms/{room}/messages", "room"), &lines, &[]).await, [200, 429]);
    assert_eq!(statuses(&app("/api/{*rest}", "rest"), &["/api", "/api/"], &[]).await, [200, 429]);

    let rules = Rules::builder().route("/{tenant}/{*rest}", by("tenant")).exempt_paths(["/{language}/about"]);
    let bench = Bench::new();
    let inner = Router::new().route("/{*all}", get("")).layer(bench.layer(rules.build().unwrap()));
    let lines = ["/acme/rooms/1", "/other/rooms/1", "/acme/users/1", "/acme/about"];
    assert_eq!(statuses(&Router::new().nest("/{tenant}", inner), &lines, &[]).await, [200, 200, 429, 429]);
}
