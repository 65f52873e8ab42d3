//! A small SaaS. Its plan has requests a minute, streams at once, an organisation's tokens for the subscription's period with
//! credits and overage, and a cap for each user. All four are decided in one call.
//!
//! `billing` stands in for the seller's database, and `complete` meters the stream. `mail` warns customers, `nightly` reports
//! usage to the billing provider, and `admin` has the plan changes and the top-up.

mod admin;
mod billing;
mod complete;
mod mail;
mod nightly;

use std::time::SystemTime;

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{StatusCode, Uri, request::Parts},
    response::Html,
    routing::{get, post},
};
use tower_weir::{
    BoxError, ConfigError, Key, KeyBy, Limit, Limiter, Quota, RateLimitLayer, Rejection, Rule, Rules, Usage,
};

use self::billing::{Billing, Customer, Plan};

fn rules(billing: &Billing) -> Result<Rules, ConfigError> {
    // The lookup runs once for a request. One without a customer is counted by address, under the fallback.
    let rule = |name, fallback, id: fn(&Customer) -> &'static str, quota: fn(Plan) -> Quota| {
        Rule::new(name, fallback)
            .key(KeyBy::extractor(billing.clone(), move |customer: &Customer| Key::id(id(customer))))
            .quota_fn(move |request| request.extensions.get().map(|customer: &Customer| quota(customer.plan)))
    };
    // A completion that fails before its stream starts is refunded.
    let tokens = |name, id, quota| {
        rule(name, Quota::unlimited(), id, quota)
            .cost(complete::STEP)
            .count_statuses_if(|status| status.is_success())
    };
    let organisation = |customer: &Customer| customer.organisation;
    Rules::builder()
        .rule(rule("requests", Quota::per_minute(10), organisation, |plan| plan.requests))
        .route("/complete", rule("streams", Quota::unlimited(), organisation, |plan| plan.streams))
        .route("/complete", tokens("tokens", organisation, |plan| plan.tokens).notify_at([80, 100]))
        .route("/complete", tokens("user-tokens", |customer| customer.user, |plan| plan.user_tokens))
        .build()
}

/// The customer's usage under the limits that a completion would meet.
async fn usage(
    State(layer): State<RateLimitLayer>,
    mut request: Parts,
) -> Result<Json<Vec<Usage>>, Rejection> {
    request.uri = Uri::from_static("/complete");
    layer.peek(&request).await.map(Json)
}

/// A page with the organisation's last 30 days.
async fn usage_by_day(
    State(limiter): State<Limiter>,
    customer: Option<Extension<Customer>>,
) -> Result<Html<String>, StatusCode> {
    let Extension(Customer { organisation, plan, .. }) = customer.ok_or(StatusCode::UNAUTHORIZED)?;
    let (tokens, key) = (Limit::new("tokens", plan.tokens), Key::id(organisation));
    let time = nightly::midnight(30)..SystemTime::now() + nightly::DAY;
    let report = limiter.report(&tokens, &key, time).await.map_err(admin::failed)?;
    let rows =
        report.days().map(|day| format!("<tr><td>{}<td>{}<td>{}", day.date(), day.units(), day.credits()));
    let heading = "<tr><th>Day (UTC)<th>Tokens from the plan<th>Tokens from credits";
    Ok(Html(format!(
        "<!doctype html><title>Usage</title><table>{heading}{}</table>",
        String::from_iter(rows)
    )))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter_from(Limiter::builder().on_threshold(mail::send))?;
    let (billing, provider) = (Billing::with_two_organisations(), nightly::Provider::default());
    tokio::spawn(nightly::every_night(limiter.clone(), billing.clone(), provider.clone()));

    let layer = RateLimitLayer::new(limiter.clone(), rules(&billing)?);
    let app = Router::new()
        .route("/complete", post(complete::complete))
        .route("/usage", get(usage).with_state(layer.clone()))
        .route("/usage/days", get(usage_by_day).with_state(limiter.clone()))
        .layer(layer)
        .nest("/admin", admin::routes(limiter.clone(), billing, provider));
    // This lets the streams finish, and then sends Redis their settlements and frees their slots.
    let try_this = "curl -i -H 'x-api-key: trial-key' -d 'one two three' http://ADDRESS/complete";
    weir_examples::serve(app, &limiter, try_this).await
}
