//! Other limiters, each with the fastest settings that keep it exact.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::ConnectInfo,
    http::{Request, Response},
};
use barnacle_rs::{BarnacleConfig, BarnacleLayer, RedisBarnacleStore};
use peer_redis::{Client, IntoConnectionInfo, io::tcp::TcpSettings};
use tower_rate_limit_redis::{KeyResolver, RateLimitLayer};

use crate::contenders::{finish, route};

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct ByAddress;

impl KeyResolver for ByAddress {
    type Key = String;
    type ErrorBody = Body;

    fn key<T>(&self, request: &Request<T>) -> Result<String, Response<Body>> {
        Ok(request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().ip().to_string())
    }
}

/// One multiplexed connection without Nagle's delay, and no timeout.
pub async fn tower_rate_limit_redis(url: &str, per_minute: u32) -> Router {
    let config =
        peer_redis::AsyncConnectionConfig::new().set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = Client::open(url.into_connection_info().unwrap()).unwrap();
    let layer = RateLimitLayer::builder()
        .conn(client.get_multiplexed_async_connection_with_config(&config).await.unwrap())
        .key_resolver(ByAddress)
        .capacity(per_minute.try_into().unwrap_or(u16::MAX))
        .emission_interval((MINUTE / per_minute).max(Duration::from_millis(1)));
    finish(route().layer(layer.build()))
}

/// A connection for each caller, so that none waits for the pool.
pub fn barnacle(url: &str, per_minute: u32, callers: usize) -> Router {
    let store = RedisBarnacleStore::with_pool_config(url, callers).unwrap();
    let layer: BarnacleLayer<RedisBarnacleStore> = BarnacleLayer::builder()
        .with_store(store)
        .with_config(BarnacleConfig::new(per_minute, MINUTE))
        .build()
        .unwrap();
    finish(route().layer(layer))
}
