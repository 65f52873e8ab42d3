//! The proxy: it has each request decided, and forwards an admitted one to the upstream.

mod claims;
mod download;
mod error;
mod headers;
mod metering;
mod own_headers;
mod pool;
mod read_after_close;
mod tunnel;
mod upload;
mod upstream;

use std::{convert::Infallible, future::poll_fn, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{CONNECTION, EXPECT},
    request::Parts,
};
use http_body_util::{Either, Full};
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
    upgrade::OnUpgrade,
};
use tower::Layer;
use tower_weir::{
    Allowed, BoxError, ClientIp, PeerAddr, RateLimitLayer, ResponseBody, Rules,
    internal::{self, RefundIfUnsent},
};

pub(crate) use self::own_headers::OwnHeaders;
use self::{
    claims::Claims,
    download::Download,
    error::ProxyError,
    headers::Peer,
    metering::{Exchange, Metered, Meters},
    upload::Upload,
    upstream::Upstream,
};
use crate::{capacity::Capacity, lifetime::Lifetime};

type Forwarded = Either<Download, Metered>;
type Body = Either<Forwarded, Full<Bytes>>;

pub(crate) struct Proxy {
    destination: ArcSwap<Destination>,
    lifetime: Lifetime,
    /// For the connections to the upstream.
    capacity: Capacity,
}

/// What a reload can change.
struct Destination {
    upstream: Arc<Upstream>,
    timeout: Duration,
    client_ip: ClientIp,
    claims: Arc<Claims>,
    own_headers: OwnHeaders,
    meters: Meters,
}

/// What the rules file says about the proxy.
pub(crate) struct Settings {
    pub(crate) uri: http::Uri,
    pub(crate) timeout: Duration,
    pub(crate) headers: OwnHeaders,
    pub(crate) rules: Rules,
}

impl Destination {
    /// Keeps the `current` upstream, with its connections, if that has not changed.
    fn new(
        settings: Settings,
        current: Option<&Arc<Upstream>>,
        capacity: &Capacity,
    ) -> Result<Self, BoxError> {
        let Settings { uri, timeout, headers, rules } = settings;
        let upstream = match current {
            Some(upstream) if upstream.uri == uri => upstream.clone(),
            _ => Arc::new(Upstream::new(uri, capacity.clone())?),
        };
        Ok(Self {
            upstream,
            timeout,
            client_ip: internal::client_ip(&rules).clone(),
            claims: Claims::new(&rules, headers.names()).into(),
            own_headers: headers,
            meters: Meters::new(&rules),
        })
    }
}

impl Proxy {
    pub(crate) fn new(settings: Settings, lifetime: Lifetime, capacity: Capacity) -> Result<Self, BoxError> {
        Ok(Self {
            destination: ArcSwap::from_pointee(Destination::new(settings, None, &capacity)?),
            lifetime,
            capacity,
        })
    }

    pub(crate) fn update(&self, settings: Settings) -> Result<(), BoxError> {
        self.destination.store(Arc::new(Destination::new(
            settings,
            Some(&self.destination.load().upstream),
            &self.capacity,
        )?));
        Ok(())
    }

    /// The service for one connection.
    pub(crate) fn service(
        self: &Arc<Self>,
        layer: &RateLimitLayer,
        peer: SocketAddr,
    ) -> impl Service<
        Request<Incoming>,
        Response = Response<ResponseBody<Body>>,
        Error = Infallible,
        Future: Send,
    > + use<> {
        let client = Arc::new(Client { proxy: self.clone(), peer: Peer::new(peer.ip()) });
        let proxy = self.clone();
        let limited = layer.layer(tower::service_fn(move |request| client.clone().forward(request)));
        service_fn(move |request: Request<Incoming>| {
            let (mut head, body) = request.into_parts();
            let upload = Upload::new(body, &proxy.destination.load().claims);
            let is_http1 = head.version < Version::HTTP_2;
            // Reading the body would tell a client that has asked to go ahead and send it.
            let reads_ahead = !upload.is_empty() && !head.headers.contains_key(EXPECT);
            let limited = headers::check(&head).map(|()| {
                head.extensions.insert(PeerAddr::new(peer));
                headers::prepare_for_limiter(&mut head);
                proxy.destination.load().claims.remove_lookalikes(&mut head.headers);
                // The proxy is always ready.
                tower::Service::call(&mut limited.clone(), Request::from_parts(head, upload.clone()))
            });
            async move {
                let refusal = |error: ProxyError| error.into_response(None).map(ResponseBody::from);
                let mut response = match limited {
                    Ok(limited) => tokio::select! {
                        biased;
                        () = poll_fn(|cx| upload.poll_read_ahead(cx)), if reads_ahead => refusal(ProxyError::Body),
                        Ok(response) = limited => response,
                    },
                    Err(error) => refusal(error),
                };
                // A client's pool must know that the connection ends with a body that was refused.
                if is_http1 && response.status().as_u16() >= 400 && upload.is_far_from_read() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok(response)
            }
        })
    }
}

/// The proxy as one connection uses it.
struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
}

impl Client {
    async fn forward(self: Arc<Self>, request: Request<Upload>) -> Result<Response<Body>, Infallible> {
        let (head, upload) = request.into_parts();
        let grpc = headers::grpc_type(&head).cloned();
        Ok(match self.try_forward(Request::from_parts(head, upload)).await {
            Ok(response) => response.map(Either::Left),
            Err(error) => error.into_response(grpc).map(|body| Either::Right(body.into())),
        })
    }

    async fn try_forward(&self, mut request: Request<Upload>) -> Result<Response<Forwarded>, ProxyError> {
        // The layer gives every request that it lets through an admission.
        let allowed: Allowed = request.extensions_mut().remove().ok_or(ProxyError::Target)?;
        let destination = self.proxy.destination.load_full();
        let meters = destination.meters.of(&allowed);
        let charge = RefundIfUnsent::new(allowed);
        let downstream = headers::asks_for_websocket(&request).then(|| hyper::upgrade::on(&mut request));
        let (mut head, upload) = request.into_parts();
        if !internal::trusts(&destination.client_ip, self.peer.address) {
            destination.claims.remove_forged(&mut head.headers);
        }
        headers::prepare_request(&mut head, &self.peer, downstream.is_some());
        destination.own_headers.apply(&mut head);

        let lifetime = &self.proxy.lifetime;
        let mut call = Call { head, upload, downstream };
        if meters.is_empty() {
            return Ok(destination.send(call, &charge, lifetime).await?.map(Either::Left));
        }
        // The box keeps the future of every other request small.
        let metered = Box::pin(async move {
            let charge = Arc::new(charge);
            let mut exchange = Exchange::new(charge.clone(), meters);
            exchange.prepare(&mut call.head, &call.upload, destination.timeout).await?;
            let own_lifetime = lifetime.clone();
            exchange.run(async move { destination.send(call, &charge, &own_lifetime).await }, lifetime).await
        });
        Ok(metered.await?.map(Either::Right))
    }
}

/// A request that is ready for the upstream.
struct Call {
    head: Parts,
    upload: Upload,
    /// The client's connection, if the request asks for a WebSocket.
    downstream: Option<OnUpgrade>,
}

impl Destination {
    async fn send(
        &self,
        call: Call,
        charge: &RefundIfUnsent,
        lifetime: &Lifetime,
    ) -> Result<Response<Download>, ProxyError> {
        let Call { head, upload, downstream } = call;
        if head.method == Method::CONNECT {
            return Err(ProxyError::Target);
        }
        let response = self.upstream.send(head, &upload, charge);
        let mut response = upload.unless_stalled(self.timeout, response).await??;
        if headers::is_coded(response.headers()) {
            return Err(ProxyError::CodedResponse);
        }
        let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switching {
            let downstream = downstream.ok_or(ProxyError::UnaskedUpgrade)?;
            // A tunnel outlives its response, so it takes the request's slots along.
            let held = (charge.allowed().permit(), response.body().room());
            lifetime.tasks.spawn(tunnel::run(downstream, hyper::upgrade::on(&mut response), held));
        }
        headers::prepare_response(&mut response, switching);
        Ok(response)
    }
}
