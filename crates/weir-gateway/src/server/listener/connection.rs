//! Serves one connection: bounds slow and oversized requests, and ends it without losing an answer.

use std::{
    convert::Infallible,
    future::ready,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{TryFutureExt, future::Either};
use http::{HeaderValue, Request, Response, StatusCode, Version, header::CONNECTION};
use hyper::{
    body::{Body, Incoming},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{net::TcpStream, time::sleep};
use tokio_util::sync::CancellationToken;
use tower_weir::BoxError;

use super::socket::Socket;
use crate::capacity::{Capacity, Room};

/// For the head of a connection's first request.
const FIRST_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For each later head, from the end of the response before. Load balancers keep idle connections
/// for 60 s, and see errors if we close first.
const NEXT_HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 200;
const STREAM_WINDOW: u32 = 256 << 10;
/// After a stop, a request that is already on its way has this long to arrive.
const GRACE: Duration = Duration::from_millis(500);

/// What a connection's requests leave for its end to know.
#[derive(Default)]
struct Seen {
    any_request: AtomicBool,
    is_stopping: AtomicBool,
}

pub(super) async fn serve<S, B>(
    stream: std::net::TcpStream,
    room: Room,
    service: S,
    stopping: CancellationToken,
    cutting_off: CancellationToken,
    capacity: Capacity,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send + 'static>,
    B: Body<Data: Send, Error: Into<BoxError>> + Default + Send + 'static,
{
    // From here on, this worker's reactor watches the socket.
    let Ok(stream) = TcpStream::from_std(stream) else { return };
    let _ = stream.set_nodelay(true);
    let (stream, may_send_more) = Socket::new(stream, room);
    let seen = Arc::new(Seen::default());

    let noted = seen.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        noted.any_request.store(true, Relaxed);
        may_send_more.store(!request.body().is_end_stream(), Relaxed);
        // When clients are waiting for room, each connection makes way after one answer.
        let is_last =
            request.version() < Version::HTTP_2 && (noted.is_stopping.load(Relaxed) || capacity.is_full());
        let response = if is_oversized(&request) {
            Either::Left(ready(Ok(too_large())))
        } else {
            Either::Right(service.call(request))
        };
        response.map_ok(move |mut response| {
            if is_last && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        })
    });
    let silent = async {
        sleep(FIRST_HEAD_TIMEOUT).await;
        if seen.any_request.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    let stopped = async {
        stopping.cancelled().await;
        seen.is_stopping.store(true, Relaxed);
        sleep(GRACE).await;
    };

    let builder = builder();
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let result = tokio::select! {
        biased;
        result = &mut connection => result,
        () = silent => return,
        () = stopped => {
            connection.as_mut().graceful_shutdown();
            cutting_off.run_until_cancelled(connection).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a connection ended badly");
    }
}

fn builder() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(NEXT_HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    // No ping can be answered in the middle of a head, so pings also cut off a slow one.
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(30));
    builder.http2().max_header_list_size(MAX_HEAD_BYTES as u32).max_concurrent_streams(MAX_STREAMS);
    // An upload that waits for its turn fills its stream's window, which must not be all of the connection's.
    builder
        .http2()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW);
    builder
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
