//! Limits per route, both ways: one set of rules over the app, and a layer on a single route.

use axum::{Router, http::Method, routing::get};
use tower_weir::{BoxError, Quota, RateLimitLayer, Route, Rule, Rules};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let rules = Rules::builder()
        .rule(Rule::new("default", Quota::per_minute(20)))
        // On top of the default, with one budget for all ids.
        .route("/users/{id}", Rule::new("users", Quota::per_minute(5)))
        // In place of the default.
        .route(
            Route::paths(["/files/{*path}"]).methods([Method::GET]).replaces(["default"]),
            Rule::new("files", Quota::per_minute(1000)),
        )
        .exempt_paths(["/healthz"])
        .build()?;
    let search = RateLimitLayer::new(limiter.clone(), Rule::new("search", Quota::per_minute(2)));

    let app = Router::new()
        .route("/users/{id}", get(|| async { "a user\n" }))
        .route("/files/{*path}", get(|| async { "a file\n" }))
        .route("/search", get(|| async { "results\n" }).layer(search))
        .route("/healthz", get(|| async { "ok\n" }))
        .layer(RateLimitLayer::new(limiter.clone(), rules));
    weir_examples::serve(app, &limiter, "curl -i http://ADDRESS/users/1").await
}
