//! What the examples share: a limiter, and a port to listen on.

use std::{env, net::SocketAddr};

use axum::Router;
use tokio::net::TcpListener;
use tower_weir::{BoxError, ConfigError, Limiter};

/// Counts in Redis if `REDIS_URL` is set, and otherwise in memory. Also starts the log.
pub fn limiter() -> Result<Limiter, ConfigError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    env::var("REDIS_URL").map_or_else(|_| Ok(Limiter::in_memory()), Limiter::redis)
}

/// Listens on `PORT`, or on 3000, and prints a command to try with `ADDRESS` filled in.
pub async fn listen(try_this: &str) -> Result<TcpListener, BoxError> {
    let address = format!("127.0.0.1:{}", env::var("PORT").unwrap_or_else(|_| "3000".to_owned()));
    let listener = TcpListener::bind(&address)
        .await
        .map_err(|error| format!("cannot listen on {address}: {error}; set PORT"))?;
    println!("Try: {}", try_this.replace("ADDRESS", &listener.local_addr()?.to_string()));
    Ok(listener)
}

/// Serves `app` with the peer's address, which limits by IP need.
pub async fn serve(app: Router, try_this: &str) -> Result<(), BoxError> {
    Ok(axum::serve(listen(try_this).await?, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
