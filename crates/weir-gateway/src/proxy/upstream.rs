//! Pooled connections to the one upstream: HTTP/2 for gRPC, and HTTP/1.1 for the rest.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, Request, Uri, Version,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING},
    uri::PathAndQuery,
};
use http_body::Body;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore};
use thread_local::ThreadLocal;
use tower_weir::BoxError;

use super::{error::ProxyError, upload::Upload};

pub(super) struct Upstream {
    pub(super) uri: Uri,
    tls: ClientConfig,
    /// Each worker has its own, so that a request never leaves its thread.
    pools: ThreadLocal<Pools>,
}

struct Pools {
    /// This worker's own copy. Each request clones it several times, and clones of one copy would make the
    /// cores contend for its reference count.
    uri: Uri,
    http1: Client<HttpsConnector<HttpConnector>, Upload>,
    http2: Client<HttpsConnector<HttpConnector>, Upload>,
}

impl Pools {
    fn new(Upstream { uri, tls, .. }: &Upstream) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(Duration::from_secs(30)));
        tcp.set_connect_timeout(Some(Duration::from_secs(10)));

        let connector = || HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        let mut client = Client::builder(TokioExecutor::new());
        // Servers such as Node's close after 5 s, and a request that meets that close is lost.
        client
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(4));
        let http1 = client.build(connector().enable_http1().wrap_connector(tcp.clone()));
        // Calls share a connection, so clients that stop reading must not use up its window.
        client
            .http2_initial_connection_window_size(i32::MAX as u32)
            .http2_initial_stream_window_size(256 << 10);
        let http2 = client.http2_only(true).build(connector().enable_http2().wrap_connector(tcp));
        Self { uri: uri.to_string().parse().unwrap_or_else(|_| uri.clone()), http1, http2 }
    }
}

impl Upstream {
    pub(super) fn new(uri: Uri) -> Result<Self, BoxError> {
        let tls = tls_config(uri.scheme_str() == Some("https"))?;
        Ok(Self { uri, tls, pools: ThreadLocal::new() })
    }

    pub(super) fn send(&self, mut request: Request<Upload>) -> Result<ResponseFuture, ProxyError> {
        let pools = self.pools.get_or(|| Pools::new(self));
        // Only the path and query come from the request, so it can never choose the server.
        let mut target = pools.uri.clone().into_parts();
        target.path_and_query = Some(request.uri().path_and_query().cloned().ok_or(ProxyError::Target)?);
        if target
            .path_and_query
            .as_ref()
            .map(PathAndQuery::path)
            .is_some_and(|path| !path.starts_with('/') && path != "*")
        {
            return Err(ProxyError::Target);
        }
        *request.uri_mut() = Uri::from_parts(target).map_err(|_| ProxyError::Target)?;

        if is_grpc(&request) {
            // HTTP/2 forbids a Host that differs from the authority.
            request.headers_mut().remove(HOST);
            return Ok(pools.http2.request(request));
        }
        *request.version_mut() = Version::HTTP_11;
        // Otherwise hyper drops the body of a GET whose length it does not know.
        if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        Ok(pools.http1.request(request))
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
