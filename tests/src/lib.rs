//! Real servers on loopback, and helpers, for the tests and benchmarks.
//!
//! `WEIR_REDIS_SERVER` names the server program; the default is `redis-server` on the `PATH`.

mod certificates;
mod cluster;
mod logs;
mod nginx;
mod process;
mod relay;
mod released;
mod sentinel;
mod server;
mod twemproxy;
pub mod web;

use std::time::{Duration, Instant};

use tower_weir::{Algorithm, Level, Limiter, LimiterBuilder, Quota, config::Config};

pub use self::{
    certificates::Certificates,
    cluster::Cluster,
    logs::Logs,
    nginx::Nginx,
    process::{Process, free_port, peak_memory},
    relay::{Fault, Relay},
    released::{Released, Terms},
    sentinel::Sentinels,
    server::Redis,
    twemproxy::Twemproxy,
};

pub const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
    Algorithm::SlidingCounter,
    Algorithm::FixedWindow,
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
];

/// Generous, so that only a real failure reaches it.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

/// A limiter whose deadline no stall of the machine will pass.
pub fn patient() -> LimiterBuilder {
    Limiter::builder().timeout(Duration::from_secs(30))
}

/// The buckets get their limit as their burst.
pub fn quota(algorithm: Algorithm, limit: u64, period_ms: u64) -> Quota {
    let rate = Quota::new(limit, ms(period_ms)).unwrap();
    match algorithm {
        Algorithm::LeakyBucket => rate.leaky_bucket(limit).unwrap(),
        _ => rate.with_algorithm(algorithm).unwrap(),
    }
}

/// The texts of a file's diagnostics at this `level`, each with its line.
pub fn diagnostics(config: &Config, level: Level) -> Vec<String> {
    config.diagnostics().iter().filter(|one| one.level() == level).map(ToString::to_string).collect()
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        tokio::time::sleep(ms(10)).await;
    }
}

pub fn block_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(ms(5));
    }
}

/// Runs the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../crates/tower-weir/README.md")]
#[doc = include_str!("../../docs/guides/billing-recipes.md")]
#[doc = include_str!("../../docs/guides/changing-a-limit.md")]
#[doc = include_str!("../../docs/guides/fair.md")]
#[doc = include_str!("../../docs/guides/handlers.md")]
#[doc = include_str!("../../docs/guides/login.md")]
#[doc = include_str!("../../docs/guides/plans.md")]
#[doc = include_str!("../../docs/guides/proxy.md")]
#[doc = include_str!("../../docs/guides/routes.md")]
#[doc = include_str!("../../docs/guides/testing.md")]
#[doc = include_str!("../../docs/guides/tower-governor.md")]
#[doc = include_str!("../../docs/guides/tracing.md")]
#[doc = include_str!("../../docs/guides/tutorial.md")]
#[doc = include_str!("../../docs/guides/users.md")]
#[doc = include_str!("../../docs/guides/waiting.md")]
#[doc = include_str!("../../docs/reference/algorithms.md")]
#[doc = include_str!("../../docs/reference/commands.md")]
#[doc = include_str!("../../docs/reference/headers.md")]
#[doc = include_str!("../../docs/reference/keys.md")]
#[doc = include_str!("../../docs/reference/leases.md")]
#[doc = include_str!("../../docs/reference/monitoring.md")]
struct Manual;
