use axum::Router;
use fastrand::Rng;
use tower::ServiceExt;
use tower_weir::{Route, Rules};
use weir_tests::web::{call, request};

use super::{in_memory, rule};
use crate::limiter::says;

/// Denies exactly the paths that match `pattern`.
fn guard(pattern: &str) -> Router {
    in_memory(Rules::builder().route(pattern, rule("guard", 0)).build().unwrap())
}

/// One of the many ways to write `segments` that some server reads as the same path.
fn respell(rng: &mut Rng, segments: &[&str]) -> String {
    let mut path = String::from("/");
    for segment in segments {
        path += rng
            .choice(["", "", "", "/", "./", "x/../", "%2e/", "x/%2E%2e/", "x/..;a/", "x%2f..%2f", ";a/"])
            .unwrap();
        for letter in segment.chars() {
            let letter = if rng.u8(..8) == 0 { letter.to_ascii_uppercase() } else { letter };
            path += &if rng.u8(..8) == 0 { format!("%{:02x}", letter as u8) } else { letter.to_string() };
        }
        path += rng.choice(["/", "/", "/", "/", ";v=1/", "%2F", "%5c", "\\"]).unwrap();
    }
    if rng.bool() { path } else { path.trim_end_matches('/').to_owned() }
}

#[tokio::test]
async fn no_spelling_escapes_a_limit() {
    let (mut rng, apps) = (
        Rng::with_seed(11),
        ["/api/users/{id}/export", "/API/Users/{id}/export/", "/api/{*rest}"].map(guard),
    );
    for _ in 0..3000 {
        let path = respell(&mut rng, &["api", "users", "7", "export"]);
        for app in &apps {
            assert_eq!(call(app, &path, &[]).await.status, 429, "{path}");
        }
    }
    for path in [
        "/api/users/a%2Fb/export",
        "/API/%75sers/a%2Fb/export",
        "/api/users/../export",
        "/api/users//export",
        "/api/;x/../users/7/export",
        "/api//../users/7/export",
        "/api//;x/../users/7/export",
        "/API\\users/a%2Fb/export",
        "http://host/api/users/7/export?x",
    ] {
        assert_eq!(call(&apps[0], path, &[]).await.status, 429, "{path}");
    }
}

#[tokio::test]
async fn no_spelling_borrows_an_exemption_or_a_replacement() {
    let rules = Rules::builder().rule(rule("default", 0)).exempt_paths(["/healthz", "/static/{*file}"]);
    let app = in_memory(
        rules
            .route(Route::paths(["/open/{*rest}"]).replaces(["default"]), rule("open", 1_000_000))
            .build()
            .unwrap(),
    );
    for path in ["/healthz", "/healthz?full", "/static/app.JS", "/static/a/../b", "/open/x"] {
        assert_eq!(call(&app, path, &[]).await.status, 200, "{path}");
    }
    for path in [
        "/healthz-report",
        "/healthz/",
        "/HEALTHZ",
        "/admin/../healthz",
        "/healthz;x",
        "/static/",
        "/static/../search/;/../static/x",
        "/static/a%2fb/../../admin",
    ] {
        assert_eq!(call(&app, path, &[]).await.status, 429, "{path}");
    }
    let mut rng = Rng::with_seed(12);
    for _ in 0..3000 {
        let frontend = rng.choice(["/static", "/open"]).unwrap();
        let path = format!("{frontend}{}", respell(&mut rng, &["..", "admin"]));
        assert_eq!(call(&app, &path, &[]).await.status, 429, "{path}");
    }
}

#[tokio::test]
async fn a_limit_covers_all_that_axum_routes_to_its_pattern() {
    let mut rng = Rng::with_seed(13);
    let (mut routed, mut spared) = (0, 0);
    for _ in 0..300 {
        let mut pattern: String = (0..rng.usize(1..4))
            .map(|n| rng.choice(["/a", "/b", "/{pN}", "/a{pN}"]).unwrap().replace('N', &n.to_string()))
            .collect();
        pattern += rng.choice(["", "", "/", "/{*rest}"]).unwrap();
        let (router, app) = (Router::new().route(&pattern, axum::routing::get("")), guard(&pattern));
        for _ in 0..60 {
            let path: String =
                (0..rng.usize(1..5)).map(|_| rng.choice(["/a", "/b", "/ab", "/"]).unwrap()).collect();
            let axum_routes = router.clone().oneshot(request(&path, &[])).await.unwrap().status() == 200;
            let limited = call(&app, &path, &[]).await.status == 429;
            // With an empty segment, the normal form differs from what axum sees.
            if ![&path, &pattern].iter().any(|text| text.contains("//") || text.ends_with('/')) {
                let stem = pattern.strip_suffix("/{*rest}").filter(|stem| !stem.is_empty());
                let by_stem = Router::new().route(stem.unwrap_or(&pattern), axum::routing::get(""));
                let is_stem = by_stem.oneshot(request(&path, &[])).await.unwrap().status() == 200;
                assert_eq!(limited, axum_routes || is_stem, "{path} under {pattern}");
                spared += usize::from(!limited);
            }
            assert!(limited || !axum_routes, "{path} escapes {pattern}");
            routed += usize::from(axum_routes);
        }
    }
    assert!(routed > 500 && spared > 500);
}

#[tokio::test]
async fn literal_braces_suffixes_and_non_ascii_match() {
    for (pattern, hit, miss) in [
        ("/{{a}}", "/%7Ba%7D", "/a"),
        ("/{name}.json", "/a.JSON", "/.json"),
        ("/café", "/CAF%C3%89", "/cafe"),
        ("/", "//", "/a"),
    ] {
        assert_eq!(super::statuses(&guard(pattern), &[hit, miss], &[]).await, [429, 200], "{pattern}");
    }
}

#[test]
fn a_bad_pattern_is_quoted_with_its_fix() {
    let deep = "/a".repeat(65);
    let cases = [
        ("users", "slash"),
        ("/users/:id", "{id}"),
        ("/api/*", "{*rest}"),
        ("/users/{id", "{name}"),
        ("/users/{}", "{name}"),
        ("/users/}", "{name}"),
        ("/{*rest}/x", "last"),
        ("/{a}{b}", "one parameter"),
        ("/search?q={q}", "no query"),
        (&deep, "64 segments"),
    ];
    for (pattern, fix) in cases {
        says(
            Rules::builder().route(pattern, rule("a", 1)).build(),
            &[&pattern[..pattern.len().min(100)], fix],
        );
    }
}
