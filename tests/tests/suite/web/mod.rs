mod axum_extractors;
mod client_ip;
mod conditions;
mod extractors;
mod fair;
mod grpc;
mod handlers;
mod header_merging;
mod headers;
mod hooks;
mod key_mistakes;
mod near_paths;
mod paths;
mod policies;
mod proxies;
mod questions;
mod readings;
mod rules;
mod service;
mod shadow;
mod slots;
mod spellings;
mod throttle;
mod waiting;
mod wiring;

use axum::{Router, extract::Request, http::StatusCode};
use tower_weir::{Limiter, ManualClock, Quota, RateLimitLayer, Rule, Rules};
use weir_tests::{Redis, web::call};

use crate::limiter::clock;

/// Answers every path with 200, or with the status that the `x-status` header asks for.
pub fn echo() -> Router {
    Router::new().fallback(async |request: Request| {
        request
            .headers()
            .get("x-status")
            .map_or(StatusCode::OK, |code| StatusCode::from_bytes(code.as_bytes()).unwrap())
    })
}

/// A Redis, and a limiter on it whose clock stands still.
pub struct Bench {
    pub redis: Redis,
    pub clock: ManualClock,
    pub limiter: Limiter,
}

impl Bench {
    pub fn new() -> Self {
        let (redis, clock) = (Redis::start(), clock());
        Self { limiter: redis.limiter_at(&clock), redis, clock }
    }

    pub fn layer(&self, rules: impl Into<Rules>) -> RateLimitLayer {
        RateLimitLayer::new(self.limiter.clone(), rules)
    }

    pub fn app(&self, rules: impl Into<Rules>) -> Router {
        echo().layer(self.layer(rules))
    }
}

pub fn in_memory(rules: impl Into<Rules>) -> Router {
    echo().layer(RateLimitLayer::new(Limiter::builder().clock(clock()).in_memory(), rules))
}

pub fn rule(name: &str, per_minute: u32) -> Rule {
    Rule::new(name, Quota::per_minute(per_minute))
}

pub async fn statuses(app: &Router, lines: &[&str], headers: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for line in lines {
        statuses.push(call(app, line, headers).await.status);
    }
    statuses
}

/// How many requests in a row get past the layer, up to 50.
pub async fn budget(app: &Router, line: &str, headers: &[&str]) -> usize {
    statuses(app, &[line; 50], headers).await.iter().take_while(|status| **status != 429).count()
}
