//! What the seller does, without any request of the customer's. Put your own authentication in front of these.

use std::{fmt::Display, time::SystemTime};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use serde_json::{Value, json};
use tower_weir::{Key, Limit, Limiter, Usage};

use crate::billing::{Billing, Row, Tier};

type Admin = State<(Limiter, Billing)>;

pub(crate) fn routes(limiter: Limiter, billing: Billing) -> Router {
    Router::new()
        .route("/{name}", get(usage))
        .route("/{name}/plan/{tier}", post(change_plan))
        .route("/{name}/top-up/{credits}", post(top_up))
        .route("/{name}/invoice", post(invoice))
        .with_state((limiter, billing))
}

fn failed(error: impl Display) -> StatusCode {
    tracing::error!(%error, "an admin's request failed");
    StatusCode::INTERNAL_SERVER_ERROR
}

/// The name and the key are those of the rule, so this is the counter that the customer's requests draw on.
fn tokens(row: Option<Row>) -> Result<(Limit, Key), StatusCode> {
    let customer = row.ok_or(StatusCode::NOT_FOUND)?.customer().map_err(failed)?;
    Ok((Limit::new("tokens", customer.tokens), Key::id(customer.name)))
}

async fn usage(
    State((limiter, billing)): Admin,
    Path(name): Path<String>,
) -> Result<Json<Usage>, StatusCode> {
    let (limit, key) = tokens(billing.find(&name))?;
    limiter.peek(&limit, &key).await.map(Json).map_err(failed)
}

/// An upgrade, a downgrade or a cancellation. Each starts a new period here.
async fn change_plan(
    State((_, billing)): Admin,
    Path((name, tier)): Path<(String, Tier)>,
) -> Result<(), StatusCode> {
    tokens(billing.update(&name, |row| (row.tier, row.period_start) = (tier, SystemTime::now())).await)
        .map(drop)
}

async fn top_up(
    State((_, billing)): Admin,
    Path((name, credits)): Path<(String, u32)>,
) -> Result<(), StatusCode> {
    tokens(billing.update(&name, |row| row.credits += u64::from(credits)).await).map(drop)
}

/// What was spent from the last invoice until the current period began.
async fn invoice(
    State((limiter, billing)): Admin,
    Path(name): Path<String>,
) -> Result<Json<Value>, StatusCode> {
    let row = billing.find(&name).ok_or(StatusCode::NOT_FOUND)?;
    let (limit, key) = tokens(Some(row))?;
    let until = limit.quota().window_at(SystemTime::now()).ok_or(StatusCode::INTERNAL_SERVER_ERROR)?.start;
    let tokens = limiter.spent(&limit, &key, row.invoiced_until..until).await.map_err(failed)?;
    // If Redis ever loses its data, only the credits that are spent after this come back.
    let credits_spent = limiter.peek(&limit, &key).await.map_err(failed)?.credits_spent();
    billing.update(&name, |row| (row.invoiced_until, row.credits_spent) = (until, credits_spent)).await;
    Ok(Json(json!({ "tokens": tokens, "credits_spent": credits_spent })))
}
