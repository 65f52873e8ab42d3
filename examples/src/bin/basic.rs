//! 100 requests a minute for each client. Start two with one `REDIS_URL`, and they share the budget.

use axum::{Router, routing::get};
use tower_weir::{BoxError, Quota, RateLimitLayer, Rule};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let app = Router::new()
        .route("/", get(|| async { "hello\n" }))
        .layer(RateLimitLayer::new(limiter.clone(), Rule::new("api", Quota::per_minute(100))));
    weir_examples::serve(app, &limiter, "curl -i http://ADDRESS/").await
}
