//! Accepts connections, bounds slow and oversized requests, and drains.

use std::{
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::Either;
use http::{Request, Response, StatusCode};
use hyper::{
    body::{Body, Incoming},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower_weir::BoxError;

use crate::workers::Workers;

/// For the head of a connection's first request.
const FIRST_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For each later head, from the end of the response before. Load balancers keep idle connections
/// for 60 s, and see errors if we close first.
const NEXT_HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 << 10;

/// The connections and tunnels that a stop waits for.
#[derive(Clone, Default)]
pub(crate) struct Lifetime {
    pub(crate) tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Lifetime {
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    /// The runtimes that take connections in turn.
    workers: Vec<Handle>,
}

impl Listener {
    pub(crate) fn bind(address: SocketAddr) -> Result<Self, String> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            Ok(Self { address: socket.local_addr()?, socket, workers: vec![Handle::current()] })
        };
        bind().map_err(|error: std::io::Error| {
            format!("cannot listen on {address}: {error}; choose another address")
        })
    }

    pub(crate) fn spread_over(self, workers: &Workers) -> Self {
        Self { workers: workers.handles(), ..self }
    }

    /// Serves HTTP/1 and HTTP/2 in the background, with a service for each peer.
    pub(crate) fn serve<S, B>(
        self,
        lifetime: &Lifetime,
        service_for: impl Fn(SocketAddr) -> S + Send + 'static,
    ) where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>
            + Send
            + 'static,
        B: Body<Data: Send, Error: Into<BoxError>> + Default + Send + 'static,
    {
        let Lifetime { tasks, stopping } = lifetime.clone();
        lifetime.tasks.spawn(async move {
            for worker in self.workers.iter().cycle() {
                let Some(accepted) = stopping.run_until_cancelled(self.socket.accept()).await else { return };
                match accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                    Ok((stream, peer)) => {
                        tasks.spawn_on(connection(stream, service_for(peer), stopping.child_token()), worker);
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection; is the limit on open files too low?");
                        sleep(Duration::from_millis(250)).await;
                    }
                }
            }
        });
    }
}

async fn connection<S, B>(stream: std::net::TcpStream, service: S, stopping: CancellationToken)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send + 'static>,
    B: Body<Data: Send, Error: Into<BoxError>> + Default + Send + 'static,
{
    // From here on, this worker's reactor watches the socket.
    let Ok(stream) = TcpStream::from_std(stream) else { return };
    let _ = stream.set_nodelay(true);
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(NEXT_HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    // No ping can be answered in the middle of a head, so pings also cut off a slow one.
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(30));
    builder.http2().max_header_list_size(MAX_HEAD_BYTES as u32);

    let started = Arc::new(AtomicBool::new(false));
    let start = started.clone();
    let service = service_fn(move |request| {
        start.store(true, Relaxed);
        if is_oversized(&request) {
            Either::Left(ready(Ok(too_large())))
        } else {
            Either::Right(service.call(request))
        }
    });
    let silent = async {
        sleep(FIRST_HEAD_TIMEOUT).await;
        if started.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let result = tokio::select! {
        result = &mut connection => result,
        () = silent => return,
        () = stopping.cancelled() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a connection ended badly");
    }
}

/// hyper bounds its buffer, but passes a head that arrives whole in a read beyond that bound.
fn is_oversized(request: &Request<Incoming>) -> bool {
    let fields: usize =
        request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    fields + request.uri().path_and_query().map_or(0, |target| target.as_str().len()) > MAX_HEAD_BYTES
}

fn too_large<B: Default>() -> Response<B> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    response
}
