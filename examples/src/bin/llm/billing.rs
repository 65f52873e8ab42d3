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
use tower_weir::{ConfigError, Key, Limit, Quota};

const PERIOD: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Tier {
    Cancelled,
    Trial,
    Pro,
}

/// Each API key, with its user and the user's organisation.
const USERS: [(&str, &str, &str); 4] = [
    ("trial-key", "tom", "tryco"),
    ("trial-key-2", "tina", "tryco"),
    ("pro-key", "alice", "acme"),
    ("pro-key-2", "bob", "acme"),
];

/// An organisation's subscription.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) tier: Tier,
    pub(crate) period_start: SystemTime,
    /// All that were ever bought, and how many of them were gone at the last nightly job.
    pub(crate) credits: u64,
    pub(crate) credits_spent: u64,
}

/// Who makes a request, and what their plan allows.
#[derive(Clone)]
pub(crate) struct Customer {
    pub(crate) organisation: &'static str,
    pub(crate) user: &'static str,
    pub(crate) plan: Plan,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) requests: Quota,
    pub(crate) streams: Quota,
    /// The organisation's budget, and the most of it that one user may take.
    pub(crate) tokens: Quota,
    pub(crate) user_tokens: Quota,
}

impl Row {
    pub(crate) fn plan(&self) -> Result<Plan, ConfigError> {
        let (requests, streams, tokens, user_tokens, overage) = match self.tier {
            Tier::Cancelled => (60, 0, 0, 0, 0),
            Tier::Trial => (60, 1, 20, 14, 0),
            Tier::Pro => (600, 3, 10_000_000, 4_000_000, u64::MAX),
        };
        let in_period = |limit| Quota::between(limit, self.period_start, self.period_start + PERIOD);
        Ok(Plan {
            requests: Quota::per_minute(requests),
            streams: Quota::concurrent(streams),
            tokens: in_period(tokens)?
                .with_credits(self.credits)?
                .with_credits_spent(self.credits_spent)?
                .with_overage(overage)?,
            user_tokens: in_period(user_tokens)?,
        })
    }

    /// The name and the key are those of the rule, so this is the counter that the organisation's requests draw on.
    pub(crate) fn tokens(&self) -> Result<(Limit, Key), ConfigError> {
        Ok((Limit::new("tokens", self.plan()?.tokens), Key::id(self.name)))
    }
}

#[derive(Clone)]
pub(crate) struct Billing {
    rows: Arc<Mutex<Vec<Row>>>,
    cache: Cache<&'static str, Row>,
}

impl Billing {
    pub(crate) fn with_two_organisations() -> Self {
        let period_start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_768_435_200);
        let row = |name, tier| Row { name, tier, period_start, credits: 0, credits_spent: 0 };
        let rows = vec![row("tryco", Tier::Trial), row("acme", Tier::Pro)];
        let cache = Cache::builder().max_capacity(100_000).time_to_live(Duration::from_secs(60)).build();
        Self { rows: Arc::new(Mutex::new(rows)), cache }
    }

    /// Changes an organisation's row. Other instances would go on with the old one for up to a minute.
    pub(crate) async fn update(&self, name: &str, change: impl FnOnce(&mut Row)) -> Option<Row> {
        let row = self.rows.lock().iter_mut().find(|row| row.name == name).map(|row| {
            change(row);
            *row
        })?;
        self.cache.invalidate(row.name).await;
        Some(row)
    }

    pub(crate) fn find(&self, name: &str) -> Option<Row> {
        self.rows().into_iter().find(|row| row.name == name)
    }

    pub(crate) fn rows(&self) -> Vec<Row> {
        self.rows.lock().clone()
    }
}

impl FromRequestParts<Billing> for Customer {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, billing: &Billing) -> Result<Self, StatusCode> {
        let api_key = request.headers.get("x-api-key").ok_or(StatusCode::UNAUTHORIZED)?;
        let (_, user, organisation) =
            USERS.into_iter().find(|(key, ..)| api_key == key).ok_or(StatusCode::UNAUTHORIZED)?;
        let row = billing.cache.optionally_get_with(organisation, async { billing.find(organisation) }).await;
        let plan =
            row.ok_or(StatusCode::UNAUTHORIZED)?.plan().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok(Self { organisation, user, plan })
    }
}
