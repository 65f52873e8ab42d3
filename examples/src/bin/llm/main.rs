//! A paid API's plan: requests a minute, streams at once, and tokens a month from the customer's billing day.
//! All three are decided in one call, and the tokens are settled when the stream ends.

use std::{convert::Infallible, time::Duration};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{FromRequestParts, State},
    http::{StatusCode, request::Parts},
    routing::{get, post},
};
use futures_util::stream;
use tower_weir::{
    Allowed, BoxError, ConfigError, Key, KeyBy, Quota, RateLimitLayer, Rejection, Reservation, Rule, Rules,
    Usage,
};

#[derive(Clone)]
struct Customer {
    name: &'static str,
    requests: Quota,
    streams: Quota,
    tokens: Quota,
}

/// Stands in for a query to the billing database.
async fn look_up(api_key: &[u8]) -> Result<Option<Customer>, ConfigError> {
    let (name, requests, streams, tokens, billing_day) = match api_key {
        b"trial-key" => ("tryco", 60, 1, 20, 1),
        b"pro-key" => ("acme", 600, 3, 10_000_000, 15),
        _ => return Ok(None),
    };
    let tokens = Quota::per_month(tokens).in_zone("Europe/Berlin")?.starting_on(billing_day)?;
    Ok(Some(Customer {
        name,
        requests: Quota::per_minute(requests),
        streams: Quota::concurrent(streams),
        tokens,
    }))
}

impl FromRequestParts<()> for Customer {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self, StatusCode> {
        let api_key = request.headers.get("x-api-key").ok_or(StatusCode::UNAUTHORIZED)?;
        let found = look_up(api_key.as_bytes()).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        found.ok_or(StatusCode::UNAUTHORIZED)
    }
}

fn rules() -> Result<Rules, ConfigError> {
    // The lookup runs once for a request. One without a customer is counted by address, under the fallback.
    let rule = |name, fallback, plan: fn(&Customer) -> Quota| {
        Rule::new(name, fallback)
            .key(KeyBy::extractor((), |customer: &Customer| Key::id(customer.name)))
            .quota_fn(move |request| request.extensions.get().map(plan))
    };
    Rules::builder()
        .rule(rule("requests", Quota::per_minute(10), |customer| customer.requests))
        .route("/complete", rule("streams", Quota::unlimited(), |customer| customer.streams))
        .route("/complete", rule("tokens", Quota::unlimited(), |customer| customer.tokens))
        .build()
}

/// A response that is being generated. One token was reserved for it.
struct Completion {
    words: std::vec::IntoIter<String>,
    sent: u64,
    tokens: Reservation,
    customer: &'static str,
}

impl Completion {
    async fn next(mut self) -> Option<(Result<String, Infallible>, Self)> {
        if let Some(word) = self.words.next() {
            tokio::time::sleep(Duration::from_millis(20)).await;
            self.sent += 1;
            return Some((Ok(word), self));
        }
        // If Redis is away, the settlement is kept and sent later.
        let usages = self.tokens.settle_and_wait(self.sent.max(1)).await.unwrap_or_default();
        warn_at_80_percent(self.customer, &usages);
        None
    }
}

/// A client that hangs up pays for what it was sent. After the stream's end this does nothing.
impl Drop for Completion {
    fn drop(&mut self) {
        self.tokens.settle(self.sent.max(1));
    }
}

fn warn_at_80_percent<'a>(customer: &str, usages: impl IntoIterator<Item = &'a Usage>) {
    for usage in usages {
        if usage.limit().name() == "tokens" && usage.crossed(0.8) {
            tracing::warn!(customer, used = usage.used(), "80% of this month's tokens are used");
        }
    }
}

/// Echoes the prompt, one word for a token. The layer holds the stream's slot until the body ends.
async fn complete(allowed: Allowed, Extension(customer): Extension<Customer>, prompt: String) -> Body {
    warn_at_80_percent(customer.name, allowed.usages());
    let words = Vec::from_iter(prompt.split_whitespace().map(|word| format!("{word}\n"))).into_iter();
    let completion =
        Completion { words, sent: 0, tokens: allowed.reservation("tokens"), customer: customer.name };
    Body::from_stream(stream::unfold(completion, Completion::next))
}

/// How the customer stands under the limits that a completion would meet.
async fn usage(
    State(layer): State<RateLimitLayer>,
    mut request: Parts,
) -> Result<Json<Vec<Usage>>, Rejection> {
    request.uri = axum::http::Uri::from_static("/complete");
    layer.peek(&request).await.map(Json)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let layer = RateLimitLayer::new(limiter.clone(), rules()?);
    let app = Router::new().route("/complete", post(complete)).route("/usage", get(usage));
    let app = app.layer(layer.clone()).with_state(layer);
    // This lets the streams finish, and then sends Redis their settlements and frees their slots.
    weir_examples::serve(
        app,
        &limiter,
        "curl -i -H 'x-api-key: trial-key' -d 'one two three' http://ADDRESS/complete",
    )
    .await
}
