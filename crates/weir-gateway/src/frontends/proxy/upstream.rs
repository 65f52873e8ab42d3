//! Pooled connections to the one upstream: HTTP/2 for gRPC, and HTTP/1.1 for the rest.

use std::{error::Error, sync::Arc, time::Duration};

use h2::Reason;
use http::{
    Extensions, HeaderValue, Request, Response, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING},
    request::Parts,
    uri::Authority,
};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::ClientConfig;
use thread_local::ThreadLocal;
use tower_weir::{BoxError, internal::RefundIfUnsent};

use super::{
    download::Download,
    error::{ProxyError, causes},
    headers::grpc_type,
    pool::{IDLE_TIMEOUT, Pool},
    read_after_close,
    upload::{Attempt, Upload},
};
use crate::{capacity::Capacity, tls};

pub(super) struct Upstream {
    pub(super) uri: Uri,
    /// For a request that names no host.
    host: HeaderValue,
    tls: ClientConfig,
    capacity: Capacity,
    /// Each worker has its own, so that a request never leaves its thread.
    pools: ThreadLocal<Pools>,
}

struct Pools {
    http1: Arc<Pool>,
    http2: Client<HttpsConnector<read_after_close::Connector>, Attempt>,
}

impl Pools {
    fn new(tls: &ClientConfig, capacity: &Capacity) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(Duration::from_secs(30)));
        tcp.set_connect_timeout(Some(Duration::from_secs(10)));

        let connector = || HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        let http2 = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            // Calls share a connection, so clients that stop reading must not use up its window.
            .http2_initial_connection_window_size(i32::MAX as u32)
            .http2_initial_stream_window_size(256 << 10)
            .http2_only(true)
            .build(connector().enable_http2().wrap_connector(read_after_close::connector(tcp.clone())));
        Self { http1: Pool::start(connector().enable_http1().wrap_connector(tcp), capacity.clone()), http2 }
    }
}

impl Upstream {
    pub(super) fn new(uri: Uri, capacity: Capacity) -> Result<Self, BoxError> {
        let tls = tls::config_for(&uri)?;
        let host = uri.authority().map_or("", Authority::as_str).parse()?;
        Ok(Self { uri, host, tls, capacity, pools: ThreadLocal::new() })
    }

    /// `charge` is told whether the upstream may have received the request.
    pub(super) async fn send(
        &self,
        mut head: Parts,
        upload: &Upload,
        charge: &RefundIfUnsent,
    ) -> Result<Response<Download>, ProxyError> {
        // Only the path and query come from the request, so it can never choose the server.
        let target =
            head.uri.path_and_query().filter(|target| target.path().starts_with('/') || *target == "*");
        let target = target.cloned().ok_or(ProxyError::Target)?;
        let pools = self.pools.get_or(|| Pools::new(&self.tls, &self.capacity));
        head.extensions = Extensions::new();
        if head.version == Version::HTTP_2
            && grpc_type(&head).is_some_and(|kind| !kind.as_bytes().starts_with(b"application/grpc-web"))
        {
            let mut uri = self.uri.clone().into_parts();
            uri.path_and_query = Some(target);
            head.uri = Uri::from_parts(uri).map_err(|_| ProxyError::Target)?;
            // HTTP/2 forbids a Host that differs from the authority.
            head.headers.remove(HOST);
            return Box::pin(send_grpc(&pools.http2, head, upload, charge)).await;
        }

        (head.uri, head.version) = (target.into(), Version::HTTP_11);
        head.headers.entry(HOST).or_insert_with(|| self.host.clone());
        if head.headers.contains_key(TE) {
            head.headers.append(CONNECTION, HeaderValue::from_static("te"));
        }
        // Otherwise hyper drops the body of a GET whose length it does not know.
        if !upload.is_empty() && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        self.send_http1(&pools.http1, head, upload, charge).await
    }

    /// The upstream can close an idle connection just as a request arrives. That request goes again on a new one, if
    /// it was never sent or is idempotent.
    async fn send_http1(
        &self,
        pool: &Arc<Pool>,
        head: Parts,
        upload: &Upload,
        charge: &RefundIfUnsent,
    ) -> Result<Response<Download>, ProxyError> {
        let mut request = Request::from_parts(head, upload.attempt().ok_or(ProxyError::Body)?);
        let mut reused = pool.reuse();
        loop {
            let is_reused = reused.is_some();
            let mut loan = match reused.take() {
                Some(loan) => loan,
                None => Box::pin(pool.connect(&self.uri)).await.map_err(ProxyError::Unreachable)?,
            };
            let Some(sender) = loan.sender() else { continue };
            let (head, body) = request.into_parts();
            let copy = (is_reused && head.method.is_idempotent()).then(|| head.clone());
            let was_sent = charge.is_sent();
            charge.set_sent(true);
            let mut failure = match sender.try_send_request(Request::from_parts(head, body)).await {
                Ok(response) => return Ok(response.map(|body| Download::new(body, Some(loan)))),
                Err(failure) => failure,
            };
            let unsent = failure.take_message();
            charge.set_sent(was_sent || unsent.is_none());
            let unsent = unsent.filter(|_| is_reused);
            let error = failure.into_error();
            let again = || {
                Some(Request::from_parts(
                    copy.filter(|_| !error.is_user() && !error.is_parse())?,
                    upload.attempt()?,
                ))
            };
            request = unsent.or_else(again).ok_or_else(|| ProxyError::sending(error.into()))?;
        }
    }
}

/// An upstream retires a connection with GOAWAY, which says which calls it has not begun. Those go again.
async fn send_grpc(
    client: &Client<HttpsConnector<read_after_close::Connector>, Attempt>,
    head: Parts,
    upload: &Upload,
    charge: &RefundIfUnsent,
) -> Result<Response<Download>, ProxyError> {
    const MAX_ATTEMPTS: u32 = 16;
    let never_ran = |cause: &(dyn Error + 'static)| match (
        cause.downcast_ref::<h2::Error>(),
        cause.downcast_ref::<hyper::Error>(),
    ) {
        (Some(error), _) => {
            error.is_remote()
                && error.reason()
                    == Some(if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM })
        }
        (_, error) => error.is_some_and(|error| error.is_canceled() || error.is_closed()),
    };
    let mut body = upload.attempt().ok_or(ProxyError::Body)?;
    let mut attempts = 1;
    loop {
        charge.set_sent(true);
        let error = match client.request(Request::from_parts(head.clone(), body)).await {
            Ok(response) => return Ok(response.map(|body| Download::new(body, None))),
            Err(error) => error,
        };
        let has_not_run = causes(&error).any(never_ran);
        charge.set_sent(!has_not_run && !error.is_connect());
        let again = (attempts < MAX_ATTEMPTS && has_not_run).then(|| upload.attempt()).flatten();
        (body, attempts) = (again.ok_or_else(|| ProxyError::sending(error.into()))?, attempts + 1);
    }
}
