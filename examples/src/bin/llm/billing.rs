//! Stands in for the seller's database, with a cache in front. Each process has a copy of its own, where yours would be shared.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};
use moka::future::Cache;
use parking_lot::Mutex;
use serde::Deserialize;
use tower_weir::{ConfigError, Quota};

const PERIOD: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Tier {
    Cancelled,
    Trial,
    Pro,
}

#[derive(Clone, Copy)]
pub(crate) struct Row {
    name: &'static str,
    api_key: &'static str,
    pub(crate) tier: Tier,
    pub(crate) period_start: SystemTime,
    pub(crate) invoiced_until: SystemTime,
    /// All that were ever bought, and how many of them were gone at the last invoice.
    pub(crate) credits: u64,
    pub(crate) credits_spent: u64,
}

#[derive(Clone)]
pub(crate) struct Customer {
    pub(crate) name: &'static str,
    pub(crate) requests: Quota,
    pub(crate) streams: Quota,
    pub(crate) tokens: Quota,
}

impl Row {
    pub(crate) fn customer(&self) -> Result<Customer, ConfigError> {
        let (requests, streams, tokens, overage) = match self.tier {
            Tier::Cancelled => (60, 0, 0, 0),
            Tier::Trial => (60, 1, 20, 0),
            Tier::Pro => (600, 3, 10_000_000, u64::MAX),
        };
        let tokens = Quota::between(tokens, self.period_start, self.period_start + PERIOD)?
            .with_credits(self.credits)?
            .with_credits_spent(self.credits_spent)?
            .with_overage(overage)?;
        Ok(Customer {
            name: self.name,
            requests: Quota::per_minute(requests),
            streams: Quota::concurrent(streams),
            tokens,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Billing {
    rows: Arc<Mutex<Vec<Row>>>,
    by_api_key: Cache<Vec<u8>, Row>,
}

impl Billing {
    pub(crate) fn with_two_customers() -> Self {
        let period_start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_768_435_200);
        let row = |name, api_key, tier| Row {
            name,
            api_key,
            tier,
            period_start,
            invoiced_until: period_start,
            credits: 0,
            credits_spent: 0,
        };
        let rows = vec![row("tryco", "trial-key", Tier::Trial), row("acme", "pro-key", Tier::Pro)];
        let by_api_key = Cache::builder().max_capacity(100_000).time_to_live(Duration::from_secs(60)).build();
        Self { rows: Arc::new(Mutex::new(rows)), by_api_key }
    }

    /// Changes a customer's row. Other instances would go on with the old one for up to a minute.
    pub(crate) async fn update(&self, name: &str, change: impl FnOnce(&mut Row)) -> Option<Row> {
        let row = self.rows.lock().iter_mut().find(|row| row.name == name).map(|row| {
            change(row);
            *row
        })?;
        self.by_api_key.invalidate(row.api_key.as_bytes()).await;
        Some(row)
    }

    pub(crate) fn find(&self, name: &str) -> Option<Row> {
        self.rows.lock().iter().find(|row| row.name == name).copied()
    }
}

impl FromRequestParts<Billing> for Customer {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, billing: &Billing) -> Result<Self, StatusCode> {
        let api_key = request.headers.get("x-api-key").ok_or(StatusCode::UNAUTHORIZED)?.as_bytes();
        let query =
            async { billing.rows.lock().iter().find(|row| row.api_key.as_bytes() == api_key).copied() };
        let row = billing
            .by_api_key
            .optionally_get_with_by_ref(api_key, query)
            .await
            .ok_or(StatusCode::UNAUTHORIZED)?;
        row.customer().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    }
}
