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
use crate::capacity::{Capacity, Room};

/// Servers such as Node's close after 5 s, and a POST that meets that close cannot be sent again.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Pool {
    connector: HttpsConnector<HttpConnector>,
    /// With when each expires, the earliest first.
    idle: Mutex<Vec<(Link, Instant)>>,
    /// All workers share it.
    capacity: Capacity,
}

/// An open connection. Its task has the room too, and a tunnel takes that over.
struct Link {
    sender: SendRequest<Attempt>,
    room: Arc<Room>,
}

impl Pool {
    pub(super) fn start(connector: HttpsConnector<HttpConnector>, capacity: Capacity) -> Arc<Self> {
        let pool = Arc::new(Self { connector, idle: Mutex::default(), capacity });
        tokio::spawn(close_expired(Arc::downgrade(&pool)));
        pool
    }

    /// The connection that was used last, so that the others expire when the load falls.
    pub(super) fn reuse(self: &Arc<Self>) -> Option<Loan> {
        let mut idle = self.idle.lock();
        let now = Instant::now();
        let (link, _) = std::iter::from_fn(|| idle.pop())
            .find(|(link, expires)| now < *expires && link.sender.is_ready())?;
        Some(Loan { link: Some(link), pool: self.clone() })
    }

    pub(super) async fn connect(self: &Arc<Self>, upstream: &Uri) -> Result<Loan, BoxError> {
        let room = Arc::new(self.capacity.room().await);
        let stream = self.connector.clone().oneshot(upstream.clone()).await?;
        let (sender, connection) = http1::handshake(stream).await?;
        // Its errors reach whichever request was using it.
        let held = room.clone();
        tokio::spawn(async move { (connection.with_upgrades().await, drop(held)) });
        Ok(Loan { link: Some(Link { sender, room }), pool: self.clone() })
    }

    /// When requests may be waiting for room, the connection makes way.
    fn put_back(&self, link: Link) {
        if !self.capacity.is_full() {
            self.idle.lock().push((link, Instant::now() + IDLE_TIMEOUT));
        }
    }
}

async fn close_expired(pool: Weak<Pool>) {
    loop {
        sleep(IDLE_TIMEOUT / 8).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        pool.idle.lock().retain(|(_, expires)| now < *expires && !pool.capacity.is_full());
    }
}

/// A connection, which returns to its pool on drop if it can take another request.
pub(super) struct Loan {
    /// It is taken only on drop.
    link: Option<Link>,
    pool: Arc<Pool>,
}

impl Loan {
    pub(super) fn sender(&mut self) -> Option<&mut SendRequest<Attempt>> {
        self.link.as_mut().map(|link| &mut link.sender)
    }

    pub(super) fn room(&self) -> Option<Arc<Room>> {
        self.link.as_ref().map(|link| link.room.clone())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(mut link) = self.link.take().filter(|link| !link.sender.is_closed()) else { return };
        if link.sender.is_ready() {
            return self.pool.put_back(link);
        }
        // The connection's task has yet to see the end of the exchange.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let pool = self.pool.clone();
            runtime.spawn(async move {
                if link.sender.ready().await.is_ok() {
                    pool.put_back(link);
                }
            });
        }
    }
}
