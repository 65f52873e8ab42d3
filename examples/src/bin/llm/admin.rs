//! What the seller does, without any request of the customer's. Put your own authentication in front of these.

use std::{collections::BTreeMap, fmt::Display, time::SystemTime};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use tower_weir::{Limiter, Usage};

use crate::{
    billing::{Billing, Tier},
    nightly::{self, Provider},
};

type Admin = State<(Limiter, Billing, Provider)>;

pub(crate) fn routes(limiter: Limiter, billing: Billing, provider: Provider) -> Router {
    Router::new()
        .route("/nightly", post(run_nightly_job))
        .route("/{name}", get(usage))
        .route("/{name}/plan/{tier}", post(change_plan))
        .route("/{name}/top-up/{credits}", post(top_up))
        .with_state((limiter, billing, provider))
}

pub(crate) fn failed(error: impl Display) -> StatusCode {
    tracing::error!(%error, "a request failed");
    StatusCode::INTERNAL_SERVER_ERROR
}

async fn usage(
    State((limiter, billing, _)): Admin,
    Path(name): Path<String>,
) -> Result<Json<Usage>, StatusCode> {
    let (limit, key) = billing.find(&name).ok_or(StatusCode::NOT_FOUND)?.tokens().map_err(failed)?;
    limiter.peek(&limit, &key).await.map(Json).map_err(failed)
}

/// An upgrade, a downgrade or a cancellation. Each starts a new period here.
async fn change_plan(
    State((_, billing, _)): Admin,
    Path((name, tier)): Path<(String, Tier)>,
) -> Result<(), StatusCode> {
    let changed = billing.update(&name, |row| (row.tier, row.period_start) = (tier, SystemTime::now())).await;
    changed.map(drop).ok_or(StatusCode::NOT_FOUND)
}

async fn top_up(
    State((_, billing, _)): Admin,
    Path((name, credits)): Path<(String, u32)>,
) -> Result<(), StatusCode> {
    let changed = billing.update(&name, |row| row.credits += u64::from(credits)).await;
    changed.map(drop).ok_or(StatusCode::NOT_FOUND)
}

/// Returns all that the billing provider has afterwards.
async fn run_nightly_job(
    State((limiter, billing, provider)): Admin,
) -> Result<Json<BTreeMap<String, [u64; 2]>>, StatusCode> {
    nightly::run(&limiter, &billing, &provider).await.map_err(failed)?;
    Ok(Json(provider.0.lock().clone()))
}
