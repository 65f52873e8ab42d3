//! A quota for each customer's plan. Authentication comes first, because a key that the client can
//! make up limits nothing, and a limit on the IP stands in front of authentication.

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use tower_weir::{BoxError, Key, KeyBy, Quota, RateLimitLayer, Rule};

#[derive(Clone)]
struct Customer {
    id: u64,
    plan: Quota,
}

async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let customer = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => Customer { id: 1, plan: Quota::per_hour(3) },
        Some(b"pro-key") => Customer { id: 2, plan: Quota::per_minute(100) },
        Some(b"internal-key") => Customer { id: 3, plan: Quota::unlimited() },
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(customer);
    Ok(next.run(request).await)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let by_plan = Rule::new("plan", Quota::per_hour(3))
        .key(KeyBy::extension(|customer: &Customer| Key::id(customer.id)))
        .quota_fn(|request| request.extensions.get::<Customer>().map(|customer| customer.plan));

    // The layer that is added last runs first.
    let app = Router::new()
        .route("/", get(|| async { "hello\n" }))
        .layer(RateLimitLayer::new(limiter.clone(), by_plan))
        .layer(middleware::from_fn(authenticate))
        .layer(RateLimitLayer::new(limiter.clone(), Rule::new("per-ip", Quota::per_minute(6000))));
    weir_examples::serve(app, &limiter, "curl -i -H 'x-api-key: free-key' http://ADDRESS/").await
}
