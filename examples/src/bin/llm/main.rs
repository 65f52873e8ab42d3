//! A paid API's whole plan: requests a minute, streams at once, and tokens for the subscription's period, with credits and
//! overage. All three are decided in one call. `billing` stands in for the seller's database, `complete` meters the stream, and
//! `admin` has the plan changes, the top-up and the invoice.

mod admin;
mod billing;
mod complete;

use axum::{
    Json, Router,
    extract::State,
    http::{Uri, request::Parts},
    routing::{get, post},
};
use tower_weir::{BoxError, ConfigError, Key, KeyBy, Quota, RateLimitLayer, Rejection, Rule, Rules, Usage};

use self::billing::{Billing, Customer};

fn rules(billing: &Billing) -> Result<Rules, ConfigError> {
    // The lookup runs once for a request. One without a customer is counted by address, under the fallback.
    let rule = |name, fallback, plan: fn(&Customer) -> Quota| {
        Rule::new(name, fallback)
            .key(KeyBy::extractor(billing.clone(), |customer: &Customer| Key::id(customer.name)))
            .quota_fn(move |request| request.extensions.get().map(plan))
    };
    // A completion that fails before its stream starts is refunded.
    let tokens = rule("tokens", Quota::unlimited(), |customer| customer.tokens)
        .cost(complete::STEP)
        .count_statuses_if(|status| status.is_success());
    Rules::builder()
        .rule(rule("requests", Quota::per_minute(10), |customer| customer.requests))
        .route("/complete", rule("streams", Quota::unlimited(), |customer| customer.streams))
        .route("/complete", tokens)
        .build()
}

/// How the customer stands under the limits that a completion would meet.
async fn usage(
    State(layer): State<RateLimitLayer>,
    mut request: Parts,
) -> Result<Json<Vec<Usage>>, Rejection> {
    request.uri = Uri::from_static("/complete");
    layer.peek(&request).await.map(Json)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (limiter, billing) = (weir_examples::limiter()?, Billing::with_two_customers());
    let layer = RateLimitLayer::new(limiter.clone(), rules(&billing)?);
    let app = Router::new().route("/complete", post(complete::complete)).route("/usage", get(usage));
    let app =
        app.layer(layer.clone()).with_state(layer).nest("/admin", admin::routes(limiter.clone(), billing));
    // This lets the streams finish, and then sends Redis their settlements and frees their slots.
    weir_examples::serve(
        app,
        &limiter,
        "curl -i -H 'x-api-key: trial-key' -d 'one two three' http://ADDRESS/complete",
    )
    .await
}
