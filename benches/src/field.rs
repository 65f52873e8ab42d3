//! Weir beside the newest ways to limit on Redis 8: the crate trypema, and the command `INCREX`.

use std::net::SocketAddr;

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    http::StatusCode,
    middleware::{Next, from_fn},
    response::IntoResponse,
};
use futures_util::future::join_all;
use tower_weir::{Algorithm, Quota};
use trypema::{
    RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize,
    hybrid::HybridRateLimiterProvider,
    redis::{RedisKey, RedisRateLimiterProvider},
};
use weir_tests::Redis;

use crate::{
    compare::{DEFAULT, PEER, contest},
    contenders::{finish, route, weir_at},
    load::{MANY_KEYS, ROUNDS, Work, measure, quantile, table},
    peers::tower_rate_limit_redis,
};

const NAMES: [&str; 6] = [DEFAULT, "Weir, fixed-window", PEER, "trypema, Redis", "trypema, hybrid", "INCREX"];

/// The route behind a check of the client's address. It sends no quota headers.
fn behind<F: Future<Output = bool> + Send>(
    admits: impl Fn(String) -> F + Clone + Send + Sync + 'static,
) -> Router {
    finish(route().layer(from_fn(move |request: Request, next: Next| {
        let admits = admits.clone();
        async move {
            let client = request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().ip().to_string();
            if admits(client).await {
                next.run(request).await
            } else {
                StatusCode::TOO_MANY_REQUESTS.into_response()
            }
        }
    })))
}

/// One instance of the contender of this `name`. trypema has its default settings.
async fn instance(name: &str, url: &str, per_minute: u32) -> Router {
    let (quota, client) = (Quota::per_minute(per_minute), redis::Client::open(url).unwrap());
    let (rate, minute) = (RateLimit::per_minute_or_panic(per_minute.into()), WindowSize::minutes_or_panic(1));
    let is_allowed = |decision| matches!(decision, RateLimitDecision::Allowed);
    // Its two providers have no trait in common.
    macro_rules! trypema {
        ($provider:ty) => {{
            let connection = client.get_connection_manager().await.unwrap();
            let provider = <$provider>::builder(connection).window_size(minute).build().unwrap();
            behind(move |key| {
                let provider = provider.clone();
                async move {
                    is_allowed(
                        provider.absolute().inc(&RedisKey::try_from(key).unwrap(), &rate, 1).await.unwrap(),
                    )
                }
            })
        }};
    }
    match name {
        DEFAULT => weir_at(url, quota),
        PEER => tower_rate_limit_redis(url, per_minute).await,
        "trypema, Redis" => trypema!(RedisRateLimiterProvider),
        "trypema, hybrid" => trypema!(HybridRateLimiterProvider),
        "INCREX" => {
            let connection = client.get_multiplexed_async_connection().await.unwrap();
            behind(move |key| {
                let (mut connection, mut command) = (connection.clone(), redis::cmd("INCREX"));
                command.arg(key).arg("UBOUND").arg(per_minute).arg(&["EX", "60", "ENX"]);
                async move { command.query_async::<(u32, u32)>(&mut connection).await.unwrap().1 > 0 }
            })
        }
        _ => weir_at(url, quota.with_algorithm(Algorithm::FixedWindow).unwrap()),
    }
}

pub async fn run() {
    let redis = [Redis::start()];
    let mut all = Vec::new();
    for name in NAMES.into_iter().filter(|name| *name != "trypema, hybrid") {
        all.push((name, instance(name, &redis[0].url(), 100).await));
    }
    contest("100,000 keys at 100/min", all, MANY_KEYS, &redis, &[PEER]).await;
    // It goes last and alone, as its background work would slow the others.
    let hybrid = vec![("trypema, hybrid", instance("trypema, hybrid", &redis[0].url(), 100).await)];
    contest("The same, counted locally between visits to Redis", hybrid, MANY_KEYS, &redis, &[]).await;

    table("Four instances, one key, 1,000 a minute, for 2 s", "contender | admitted, median | most");
    for name in NAMES.into_iter().filter(|name| *name != "Weir, fixed-window") {
        let mut admitted = Vec::new();
        for _ in 0..ROUNDS {
            let redis = Redis::start();
            let url = redis.url();
            let instances = join_all((0..4).map(|_| instance(name, &url, 1000))).await;
            let flood = |app| measure(app, Work { callers: 64, keys: 1 }, &[]);
            admitted.push(
                join_all(instances.into_iter().map(flood)).await.iter().map(|figures| figures.admitted).sum(),
            );
        }
        println!("| {name} | {} | {} |", quantile(&mut admitted, 0.5), quantile(&mut admitted, 1.0));
    }
}
