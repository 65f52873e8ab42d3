//! One worker's idle HTTP/1.1 connections to the upstream.
//!
//! hyper-util's pool serves many hosts, so it hashes and clones the URI for each request. It also does not
//! say whether a connection was reused, which decides whether a failed request is worth another try.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use http::Uri;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_weir::BoxError;

use super::upload::Attempt;

/// Servers such as Node's close after 5 s, and a POST that meets that close cannot be sent again.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Pool {
    connector: HttpsConnector<HttpConnector>,
    /// With when each expires, the earliest first.
    idle: Mutex<Vec<(SendRequest<Attempt>, Instant)>>,
}

impl Pool {
    pub(super) fn start(connector: HttpsConnector<HttpConnector>) -> Arc<Self> {
        let pool = Arc::new(Self { connector, idle: Mutex::default() });
        tokio::spawn(close_expired(Arc::downgrade(&pool)));
        pool
    }

    /// The connection that was used last, so that the others expire when the load falls.
    pub(super) fn reuse(self: &Arc<Self>) -> Option<Loan> {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        let (sender, _) = std::iter::from_fn(|| idle.pop())
            .find(|(sender, expires)| now < *expires && sender.is_ready())?;
        Some(Loan { sender: Some(sender), pool: self.clone() })
    }

    pub(super) async fn connect(self: &Arc<Self>, upstream: &Uri) -> Result<Loan, BoxError> {
        let stream = self.connector.clone().oneshot(upstream.clone()).await?;
        let (sender, connection) = http1::handshake(stream).await?;
        // Its errors reach whichever request was using it.
        tokio::spawn(connection.with_upgrades());
        Ok(Loan { sender: Some(sender), pool: self.clone() })
    }

    fn put_back(&self, sender: SendRequest<Attempt>) {
        self.idle.lock().push((sender, Instant::now() + IDLE_TIMEOUT));
    }
}

async fn close_expired(pool: Weak<Pool>) {
    loop {
        sleep(IDLE_TIMEOUT / 8).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        pool.idle.lock().retain(|(_, expires)| now < *expires);
    }
}

/// A connection, which returns to its pool on drop if it can take another request.
pub(super) struct Loan {
    /// It is taken only on drop.
    sender: Option<SendRequest<Attempt>>,
    pool: Arc<Pool>,
}

impl Loan {
    pub(super) fn sender(&mut self) -> Option<&mut SendRequest<Attempt>> {
        self.sender.as_mut()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(mut sender) = self.sender.take().filter(|sender| !sender.is_closed()) else { return };
        if sender.is_ready() {
            return self.pool.put_back(sender);
        }
        // The connection's task has yet to see the end of the exchange.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let pool = self.pool.clone();
            runtime.spawn(async move {
                if sender.ready().await.is_ok() {
                    pool.put_back(sender);
                }
            });
        }
    }
}
