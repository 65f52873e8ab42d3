//! An axum application with one limiter, for `benches/run race`. It is also built against the last release, so it uses only
//! what both have. Weir has its default settings.
//!
//! `LIMITER URL PER_MINUTE THREADS load KEYS CALLERS MILLISECONDS` prints how many requests were decided in that time.
//! `LIMITER URL PER_MINUTE THREADS serve PORT` serves the same application on loopback.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use axum::{
    Extension, Router,
    body::Body,
    extract::ConnectInfo,
    http::{Request, Response},
    routing::get,
};
use tokio::{net::TcpListener, task::JoinSet};
use tower::ServiceExt;
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};
use tower_weir::{Allowed, BoxError, Limiter, Quota, RateLimitLayer, Rule, Rules};

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct ByAddress;

impl tower_rate_limit_redis::KeyResolver for ByAddress {
    type Key = String;
    type ErrorBody = Body;

    fn key<T>(&self, request: &Request<T>) -> Result<String, Response<Body>> {
        let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
        peer.map(|peer| peer.ip().to_string()).ok_or_else(Response::default)
    }
}

fn main() -> Result<(), BoxError> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    let [limiter, url, per_minute, threads, ref command @ ..] = arguments[..] else {
        return Err("give a limiter, a URL, a limit, the threads and a command".into());
    };
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(threads.parse()?).enable_all().build()?.block_on(async {
        let per_minute = per_minute.parse()?;
        let app = app(limiter, url, per_minute).await?.with_state(());
        match *command {
            ["load", keys, callers, ms] => {
                let load = Load {
                    keys: keys.parse()?,
                    key_changes: per_minute > u16::MAX.into(),
                    has_weirs_headers: matches!(limiter, "redis" | "plan"),
                    start: Instant::now(),
                    time: Duration::from_millis(ms.parse()?),
                };
                let callers = JoinSet::from_iter((0..callers.parse()?).map(|_: u32| load.call(app.clone())));
                println!("{}", callers.join_all().await.into_iter().sum::<u64>());
                Ok(())
            }
            ["serve", port] => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.parse::<u16>()?)).await?;
                println!("listening on http://{}", listener.local_addr()?);
                let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>());
                Ok(tokio::spawn(server.into_future()).await??)
            }
            _ => Err("the command is `load` or `serve`".into()),
        }
    })
}

async fn app(limiter: &str, url: &str, per_minute: u32) -> Result<Router, BoxError> {
    let app = Router::new().route("/", get(async || "ok"));
    let rate = Rule::new("api", Quota::per_minute(per_minute));
    Ok(match limiter {
        "redis" => app.layer(RateLimitLayer::new(Limiter::redis(url)?, rate)),
        "memory" => app.layer(RateLimitLayer::new(Limiter::in_memory(), rate)),
        "plan" => {
            let slots = Rule::new("streams", "100 concurrent".parse::<Quota>()?);
            let month = Rule::new("tokens", Quota::per_month(1_000_000_000)).cost(1000);
            let rules = Rules::builder().rule(rate).rule(slots).rule(month).build()?;
            let settle =
                async |Extension(allowed): Extension<Allowed>| allowed.reservation("tokens").settle(407);
            Router::new().route("/", get(settle)).layer(RateLimitLayer::new(Limiter::redis(url)?, rules))
        }
        "tower_governor" => {
            let mut config = GovernorConfigBuilder::default();
            config.period(MINUTE / per_minute).burst_size(per_minute);
            app.layer(GovernorLayer::new(config.use_headers().finish().ok_or("the limit is out of range")?))
        }
        "tower-rate-limit-redis" => {
            let layer = tower_rate_limit_redis::RateLimitLayer::builder()
                .conn(peer_redis::Client::open(url)?.get_multiplexed_async_connection().await?)
                .key_resolver(ByAddress)
                .capacity(per_minute.try_into().unwrap_or(u16::MAX))
                .emission_interval(Duration::from_millis(600));
            app.layer(layer.build())
        }
        _ => return Err(format!("unknown limiter {limiter:?}").into()),
    })
}

#[derive(Clone, Copy)]
struct Load {
    keys: u32,
    /// The peer admits at most 65,535 at once, so a lone key that is to be admitted changes every 250 ms.
    key_changes: bool,
    /// A request that Weir let through in an outage has no headers, and is no decision.
    has_weirs_headers: bool,
    start: Instant,
    time: Duration,
}

impl Load {
    /// Sends each request when the last is answered, and returns how many were decided.
    async fn call(self, app: Router) -> u64 {
        let mut random = fastrand::Rng::new();
        let mut decided = 0;
        while let Some(elapsed) = Some(self.start.elapsed()).filter(|elapsed| *elapsed < self.time) {
            let client = match self.keys {
                1 if self.key_changes => elapsed.as_millis() as u32 / 250,
                keys => random.u32(..keys),
            };
            let mut request = Request::new(Body::empty());
            let address = Ipv4Addr::from(0xC612_0000 + client);
            request.extensions_mut().insert(ConnectInfo(SocketAddr::from((address, 1))));
            // A caller whose answers need no waiting would otherwise keep its thread, as no server does.
            tokio::task::coop::consume_budget().await;
            let Ok(response) = app.clone().oneshot(request).await;
            decided +=
                u64::from(!self.has_weirs_headers || response.headers().contains_key("ratelimit-remaining"));
        }
        decided
    }
}
