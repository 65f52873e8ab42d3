//! Forwards an admitted request to the upstream, and its response back.

mod download;
mod error;
mod headers;
mod pool;
mod tunnel;
mod upload;
mod upstream;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use tower_weir::{Allowed, BoxError, ClientIp};

pub(crate) use self::headers::prepare_for_limiter;
use self::{download::Download, error::ProxyError, headers::Peer, upload::Upload, upstream::Upstream};
use crate::{listener::Lifetime, settings::Settings};

type Body = Either<Download, Full<Bytes>>;

pub(crate) struct Proxy {
    destination: ArcSwap<Destination>,
    lifetime: Lifetime,
}

/// What a reload can change.
struct Destination {
    upstream: Arc<Upstream>,
    timeout: Duration,
    client_ip: ClientIp,
}

impl Destination {
    /// Keeps the `current` upstream, with its connections, if that has not changed.
    fn new(settings: &Settings, current: Option<&Arc<Upstream>>) -> Result<Self, BoxError> {
        let uri = settings
            .upstream
            .as_ref()
            .ok_or("`upstream` is missing; add upstream = \"http://127.0.0.1:3000\"")?;
        let upstream = match current {
            Some(upstream) if upstream.uri == *uri => upstream.clone(),
            _ => Arc::new(Upstream::new(uri.clone())?),
        };
        Ok(Self {
            upstream,
            timeout: settings.upstream_timeout,
            client_ip: settings.config.rules().client_ip().clone(),
        })
    }
}

impl Proxy {
    pub(crate) fn new(settings: &Settings, lifetime: Lifetime) -> Result<Self, BoxError> {
        Ok(Self { destination: ArcSwap::from_pointee(Destination::new(settings, None)?), lifetime })
    }

    pub(crate) fn update(&self, settings: &Settings) -> Result<(), BoxError> {
        self.destination
            .store(Arc::new(Destination::new(settings, Some(&self.destination.load().upstream))?));
        Ok(())
    }

    pub(crate) fn client(self: &Arc<Self>, peer: SocketAddr) -> Arc<Client> {
        Arc::new(Client { proxy: self.clone(), peer: Peer::new(peer.ip()) })
    }
}

/// The proxy as one connection uses it.
pub(crate) struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
}

impl Client {
    pub(crate) async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        Ok(match self.try_forward(request).await {
            Ok(response) => response.map(Either::Left),
            Err(error) => error.into_response().map(Either::Right),
        })
    }

    async fn try_forward(&self, mut request: Request<Incoming>) -> Result<Response<Download>, ProxyError> {
        if request.method() == Method::CONNECT {
            return Err(ProxyError::Target);
        }
        let destination = self.proxy.destination.load_full();
        let downstream = headers::asks_for_websocket(&request).then(|| hyper::upgrade::on(&mut request));
        // A tunnel outlives its response, so it takes the request's slots along.
        let permit = downstream.as_ref().and_then(|_| request.extensions().get().map(Allowed::permit));
        let (mut parts, body) = request.into_parts();
        let (body, progress) = Upload::watch(body);
        let trusted = destination.client_ip.trusts(self.peer.address);
        headers::prepare_request(&mut parts, &self.peer, trusted, downstream.is_some());

        let response = destination.upstream.send(Request::from_parts(parts, body));
        let mut response =
            progress.unless_stalled(destination.timeout, response).await.ok_or(ProxyError::Silent)??;
        let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switching {
            let downstream = downstream.ok_or(ProxyError::UnaskedUpgrade)?;
            self.proxy.lifetime.tasks.spawn(tunnel::run(
                downstream,
                hyper::upgrade::on(&mut response),
                permit,
            ));
        }
        headers::prepare_response(&mut response, switching);
        Ok(response)
    }
}
