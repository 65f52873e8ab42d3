//! What the examples share: a limiter, and a port to listen on.

use std::{env, net::SocketAddr};

use axum::Router;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tower_weir::{BoxError, ConfigError, Limiter, LimiterBuilder};

/// Counts in Redis if `REDIS_URL` is set, and otherwise in memory. Also starts the log.
pub fn limiter() -> Result<Limiter, ConfigError> {
    limiter_from(Limiter::builder())
}

/// The same, with other settings.
pub fn limiter_from(builder: LimiterBuilder) -> Result<Limiter, ConfigError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match env::var("REDIS_URL") {
        Ok(url) => builder.redis(url),
        Err(_) => Ok(builder.in_memory()),
    }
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

/// Serves `app` with the peer's address, which limits by IP need, until it is told to stop.
pub async fn serve(app: Router, limiter: &Limiter, try_this: &str) -> Result<(), BoxError> {
    let stopped = stopped()?;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listen(try_this).await?, app).with_graceful_shutdown(stopped).await?;
    // The last requests' settlements and refunds may still be on their way to Redis.
    limiter.flush().await;
    Ok(())
}

/// Ends at Ctrl-C or SIGTERM.
pub fn stopped() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
