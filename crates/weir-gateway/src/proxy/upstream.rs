//! Pooled connections to the one upstream: HTTP/2 for gRPC, and HTTP/1.1 for the rest.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, Request, Response, Uri, Version,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING},
    uri::Authority,
};
use http_body::Body;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore};
use thread_local::ThreadLocal;
use tower_weir::BoxError;

use super::{
    download::Download,
    error::ProxyError,
    pool::{IDLE_TIMEOUT, Pool},
    upload::Upload,
};

pub(super) struct Upstream {
    pub(super) uri: Uri,
    /// For a request that names no host.
    host: HeaderValue,
    tls: ClientConfig,
    /// Each worker has its own, so that a request never leaves its thread.
    pools: ThreadLocal<Pools>,
}

struct Pools {
    http1: Arc<Pool>,
    http2: Client<HttpsConnector<HttpConnector>, Upload>,
}

impl Pools {
    fn new(tls: &ClientConfig) -> Self {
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
            .build(connector().enable_http2().wrap_connector(tcp.clone()));
        Self { http1: Pool::start(connector().enable_http1().wrap_connector(tcp)), http2 }
    }
}

impl Upstream {
    pub(super) fn new(uri: Uri) -> Result<Self, BoxError> {
        let tls = tls_config(uri.scheme_str() == Some("https"))?;
        let host = uri.authority().map_or("", Authority::as_str).parse()?;
        Ok(Self { uri, host, tls, pools: ThreadLocal::new() })
    }

    pub(super) async fn send(&self, mut request: Request<Upload>) -> Result<Response<Download>, ProxyError> {
        // Only the path and query come from the request, so it can never choose the server.
        let target =
            request.uri().path_and_query().filter(|target| target.path().starts_with('/') || *target == "*");
        let target = target.cloned().ok_or(ProxyError::Target)?;
        let pools = self.pools.get_or(|| Pools::new(&self.tls));
        if is_grpc(&request) {
            let mut uri = self.uri.clone().into_parts();
            uri.path_and_query = Some(target);
            *request.uri_mut() = Uri::from_parts(uri).map_err(|_| ProxyError::Target)?;
            // HTTP/2 forbids a Host that differs from the authority.
            request.headers_mut().remove(HOST);
            return Ok(Box::pin(pools.http2.request(request)).await?.map(|body| Download::new(body, None)));
        }

        (*request.uri_mut(), *request.version_mut()) = (target.into(), Version::HTTP_11);
        request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        // Otherwise hyper drops the body of a GET whose length it does not know.
        if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        loop {
            let (mut loan, is_reused) = match pools.http1.reuse() {
                Some(loan) => (loan, true),
                None => {
                    (Box::pin(pools.http1.connect(&self.uri)).await.map_err(ProxyError::Unreachable)?, false)
                }
            };
            let Some(sender) = loan.sender() else { continue };
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(|body| Download::new(body, Some(loan)))),
                Err(mut error) => match error.take_message().filter(|_| is_reused) {
                    Some(unsent) => request = unsent,
                    None => return Err(error.into_error().into()),
                },
            }
        }
    }
}

fn is_grpc(request: &Request<Upload>) -> bool {
    let grpc =
        |kind: &[u8]| kind.starts_with(b"application/grpc") && !kind.starts_with(b"application/grpc-web");
    request.version() == Version::HTTP_2
        && request.headers().get(CONTENT_TYPE).is_some_and(|kind| grpc(kind.as_bytes()))
}

/// A plain upstream must not need the machine to have root certificates.
fn tls_config(https: bool) -> Result<ClientConfig, BoxError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = if https {
        builder
            .with_native_roots()
            .map_err(|error| format!("{error}; install root certificates, or set SSL_CERT_FILE"))?
    } else {
        builder.with_root_certificates(RootCertStore::empty())
    };
    Ok(builder.with_no_client_auth())
}
