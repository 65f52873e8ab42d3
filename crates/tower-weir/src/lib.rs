//! Rate limiting for tower, axum and tonic services, shared exactly between instances through Redis.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tower_weir::{Limiter, Quota, RateLimitLayer, Rule};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = Limiter::redis("redis://127.0.0.1:6379")?; // or Limiter::in_memory()
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new(limiter, Rule::new("api", Quota::per_minute(100)))); // per client IP
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! # Why Weir
//!
//! - **Exact.** While Redis is up, all instances together never admit more than the limit allows.
//! - **Fast.** Concurrent requests share one call to Redis, and a flood on one key costs Redis almost nothing.
//! - **Calm in an outage.** A request waits 250 ms at most. Each instance then goes on limiting by itself, and
//!   Redis gets the billed usage afterwards. See [`FailurePolicy`].
//! - **Fit for invoices.** Monthly quotas, credits and overage are counted to the unit, through network faults. See
//!   [`Limiter::report`].
//! - **Fair.** Tenants can share one limit, so that a flood starves nobody. See [`Rule::fair_by`].
//! - **Never off in silence.** Whatever goes uncounted shows in the log, in a metric and in [`Limiter::health`].
//!
//! The crate `weir-gateway` adds a console that shows who is being refused, and a proxy for services in other languages.
//! The manual is the folder `docs` in Weir's repository.
//!
//! # The main types
//!
//! | Type | Meaning |
//! |---|---|
//! | [`Quota`] | How much: a count per period and an [`Algorithm`], or a count of requests in flight. |
//! | [`Limit`] | A named quota, with its [`FailurePolicy`]. The name selects the counter. |
//! | [`Key`] | Whose budget: an address, a user, a secret, or a tuple of them. |
//! | [`Limiter`] | A handle on Redis or on memory. It works without HTTP too. |
//! | [`Allowed`], [`Denied`] | A decision, with a [`Usage`] for each limit. |
//! | [`Rule`] | A limit for HTTP requests: [where the key is](KeyBy), the cost and the quota. |
//! | [`Rules`] | A checked set of rules, with [routes](Route), exemptions and [trusted proxies](ClientIp). |
//! | [`RateLimitLayer`] | The middleware, which applies a rule or rules through a limiter. |
//! | [`ThrottleLayer`] | The middleware for outbound calls, which waits instead of failing. |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` (default) | The peer from `ConnectInfo`, the route from `MatchedPath`, keys from extractors, `ClientAddress`, and decisions in responses. |
//! | `tonic` | The peer from `TcpConnectInfo`, and `Denied` as a `Status`. |
//! | `calendar` (default) | Quotas for a month or a year, and days and weeks in a time zone. |
//! | `tls` | `rediss://`, through rustls. |
//! | `cluster` (default), `sentinel` | Those kinds of [`RedisConfig`]. |
//! | `metrics` | Counters and histograms, through version 0.25 of the `metrics` crate. |
//! | `serde` | Quotas, algorithms, policies and modes in your own settings, and `Usage` and `Report` as JSON. |
//! | `toml` | The rules file, in the `config` module. |

// On docs.rs, this labels each item with the features that it needs.
#![cfg_attr(docsrs, feature(doc_cfg))]

// Imports point down this list. Nothing below `extract` knows HTTP.
#[cfg(feature = "toml")]
#[doc(hidden)]
pub mod internal;

#[cfg(feature = "toml")]
pub mod config;
#[cfg(feature = "serde")]
mod with_serde;

mod layer;
pub mod throttle;
mod tools;

mod rules;

mod extract;

mod limiter;

mod store;

mod algorithm;

mod observe;

mod model;

#[cfg(feature = "_simulation")]
#[doc(hidden)]
pub mod simulation;

/// The pool that [`RedisConfig::pool`] takes, and through it the matching `redis` crate.
pub use deadpool_redis;
/// The version of `metrics` that Weir records through. A recorder of another version sees nothing.
#[cfg(feature = "metrics")]
pub use metrics;

#[cfg(feature = "axum")]
pub use self::layer::ClientAddress;
pub use self::{
    extract::{BoxError, ClientIp, KeyBy, KeyExtractor, PeerAddr},
    layer::{AnyResponse, HookResponse, RateLimit, RateLimitLayer, Rejection, ResponseBody, ResponseFuture},
    limiter::{
        Allowed, Day, DecidedBy, Denied, FlushError, Health, HookResult, Limiter, LimiterBuilder, Override,
        PendingUsage, Permit, Report, Reservation, Threshold, Usage,
    },
    model::{
        Algorithm, ChangeError, Charge, Clock, ConfigError, Diagnostic, FailurePolicy, Key, Level, Limit,
        ManualClock, Quota, StoreError, StoreErrorKind,
    },
    observe::Problem,
    rules::{HeaderStyle, MissingKey, Mode, Route, Rule, Rules, RulesBuilder},
    store::redis::{Credentials, RedisConfig, ServerHealth, ServerState},
    throttle::ThrottleLayer,
    tools::{Top, replay},
};
