//! The same route behind Weir and behind the baseline, limited by the client's address.

use std::{net::SocketAddr, sync::LazyLock};

use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::get,
};
use tower_weir::{
    FailurePolicy, Limiter, Quota, RateLimitLayer, RedisConfig, Rule, Rules,
    deadpool_redis::{Manager, Pool},
};

pub fn route() -> Router {
    Router::new().route("/", get(async || "hello"))
}

/// Builds the routes once, as `axum::serve` does.
pub fn finish(app: Router) -> Router {
    app.with_state(())
}

/// Fails closed, so that a request that Redis did not decide stops the benchmark.
pub fn limiter(redis: impl Into<RedisConfig>) -> Limiter {
    weir_tests::patient().on_failure(FailurePolicy::Closed).redis(redis).unwrap()
}

pub fn weir(limiter: Limiter, rules: impl Into<Rules>) -> Router {
    finish(route().layer(RateLimitLayer::new(limiter, rules)))
}

pub fn weir_at(url: &str, quota: Quota) -> Router {
    weir(limiter(url), Rule::new("api", quota))
}

/// The usual way: a checkout from a pool of 16, and a token-bucket script, for each request.
pub fn baseline(url: &str, per_minute: u32) -> Router {
    let pool = Pool::builder(Manager::new(url).unwrap()).max_size(16).build().unwrap();
    finish(route().layer(from_fn_with_state((pool, per_minute), limit)))
}

async fn limit(
    State((pool, per_minute)): State<(Pool, u32)>,
    request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    static SCRIPT: LazyLock<redis::Script> =
        LazyLock::new(|| redis::Script::new(include_str!("baseline.lua")));
    let ConnectInfo(peer) = request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap();
    let mut connection = pool.get().await.unwrap();
    let admitted: bool =
        SCRIPT.key(format!("rl:{}", peer.ip())).arg(per_minute).invoke_async(&mut connection).await.unwrap();
    drop(connection);
    if admitted { Ok(next.run(request).await) } else { Err(StatusCode::TOO_MANY_REQUESTS) }
}
