//! A worker that calls somebody else's HTTP API. However many run, together they stay under its limit, and all
//! pause when it answers with `Retry-After`.
//!
//! `worker [URL [CALLS [RATE]]]`. Without a URL it calls an API of its own.

use std::{env, time::Duration};

use axum::{Router, body::Body, http::Request};
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::{ServiceBuilder, ServiceExt};
use tower_weir::{BoxError, Limit, ThrottleLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = match env::args().nth(1) {
        Some(url) => url,
        None => own_api().await?,
    };
    let calls: usize = env::args().nth(2).map_or(Ok(10), |calls| calls.parse())?;
    let limit = Limit::new("their-api", env::args().nth(3).as_deref().unwrap_or("5/s burst 2").parse()?);

    let limiter = weir_examples::limiter()?;
    let client = ServiceBuilder::new()
        .layer(ThrottleLayer::per_host(limiter.clone(), limit).obey_retry_after(Duration::from_secs(300)))
        .service(Client::builder(TokioExecutor::new()).build_http());

    let call = async |job: usize| {
        let response = client.clone().oneshot(Request::get(&url).body(Body::empty())?).await?;
        println!("job {job}: {}", response.status());
        Ok::<_, BoxError>(())
    };
    stream::iter(0..calls).map(Ok).try_for_each_concurrent(8, call).await?;
    limiter.flush().await;
    Ok(())
}

async fn own_api() -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().fallback(async || "done")).into_future());
    Ok(url)
}
