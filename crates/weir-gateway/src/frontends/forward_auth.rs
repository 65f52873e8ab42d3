//! Answers the question that nginx, Traefik, Caddy or Envoy asks before it forwards a request.
//!
//! The path chooses the dialect. Headers never do, because a client's own pass through the proxy.

use std::{convert::Infallible, future::ready, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, HOST},
    request::Parts,
};
use http_body_util::Empty;
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use tower::Layer;
use tower_weir::{ClientIp, PeerAddr, RateLimitLayer, ResponseBody, internal};

use crate::{capacity::Capacity, request_target};

const FORWARDED: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-method"), HeaderName::from_static("x-forwarded-uri")];
const ORIGINAL: [HeaderName; 2] =
    [HeaderName::from_static("x-original-method"), HeaderName::from_static("x-original-uri")];
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

type Answer = Response<ResponseBody<Empty<Bytes>>>;
type Refusal = (StatusCode, &'static str);

pub(crate) struct ForwardAuth {
    client_ip: ArcSwap<ClientIp>,
    patient: RateLimitLayer,
    /// Requests that wait hold their connections. They must not take the last ones, or the others' questions would time out.
    hasty: RateLimitLayer,
    capacity: Capacity,
}

impl ForwardAuth {
    /// The longest that a request is held back. The recipes wait 5 s for an answer, and then let the request pass.
    pub(crate) const PATIENCE: Duration = Duration::from_secs(4);

    pub(crate) fn new(client_ip: ClientIp, layer: &RateLimitLayer, capacity: Capacity) -> Self {
        let [patient, hasty] =
            [Self::PATIENCE, Duration::ZERO].map(|time| internal::for_questions(layer, time));
        Self { client_ip: ArcSwap::from_pointee(client_ip), patient, hasty, capacity }
    }

    pub(crate) fn update(&self, client_ip: ClientIp) {
        self.client_ip.store(Arc::new(client_ip));
    }

    /// The service for one connection.
    pub(crate) fn service(
        self: &Arc<Self>,
        peer: SocketAddr,
    ) -> impl Service<Request<Incoming>, Response = Answer, Error = Infallible, Future: Send> + use<> {
        // An empty 200 is the one answer that every proxy takes as a yes.
        let allow = |_: Request<()>| ready(Ok::<_, Infallible>(Response::new(Empty::new())));
        let frontend = self.clone();
        service_fn(move |call: Request<Incoming>| {
            // The body is never waited for, as nginx can announce one and send none.
            let (mut head, _) = call.into_parts();
            let is_nginx = head.uri.path() == "/nginx";
            let layer = if frontend.capacity.is_half_full() { &frontend.hasty } else { &frontend.patient };
            let decision = (head.uri.path() != "/health").then(|| {
                frontend.restore(&mut head, peer).map(|()| {
                    tower::Service::call(
                        &mut layer.layer(tower::service_fn(allow)),
                        Request::from_parts(head, ()),
                    )
                })
            });
            async move {
                let mut answer = match decision {
                    Some(Ok(decision)) => without_grpc(decision.await?),
                    Some(Err(refusal)) => refuse(refusal, peer),
                    None => Answer::default(),
                };
                // Every question has the same URL, so a cache would give one answer to all.
                answer.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
                Ok(if is_nginx { for_nginx(answer) } else { answer })
            }
        })
    }

    /// Turns the proxy's call into the request that it asks about.
    fn restore(&self, call: &mut Parts, peer: SocketAddr) -> Result<(), Refusal> {
        if !internal::trusts(&self.client_ip.load(), peer.ip()) {
            return Err((
                StatusCode::FORBIDDEN,
                "the caller is no trusted proxy; add it to trusted_proxies in [client_ip]",
            ));
        }
        call.extensions.insert(PeerAddr::new(peer));
        let [method, target] = match call.uri.path() {
            "/check" => {
                if call.headers.contains_key(FORWARDED_HOST) {
                    let host =
                        only(&call.headers, &FORWARDED_HOST).filter(|host| !host.as_bytes().contains(&b','));
                    let several =
                        "X-Forwarded-Host names several hosts; have the proxy set it, and not append";
                    call.headers.insert(HOST, host.cloned().ok_or((StatusCode::BAD_REQUEST, several))?);
                }
                FORWARDED
            }
            "/nginx" => ORIGINAL,
            _ => {
                let target =
                    call.uri.path_and_query().and_then(|target| target.as_str().strip_prefix("/envoy"));
                call.uri = target
                    .and_then(|target| request_target::read(target.as_bytes()))
                    .ok_or((StatusCode::NOT_FOUND, "call /check, /nginx or /envoy/"))?;
                return Ok(());
            }
        };
        let method = only(&call.headers, &method).and_then(|method| method.as_bytes().try_into().ok());
        // Some servers end the target at a `#`, and others read on.
        let target = only(&call.headers, &target)
            .map(HeaderValue::as_bytes)
            .filter(|target| !target.contains(&b'#'))
            .and_then(request_target::read);
        let lacking = "the call needs one valid method and URI: X-Forwarded-Method and -Uri for /check, or X-Original-Method and -URI for /nginx";
        (call.method, call.uri) = method.zip(target).ok_or((StatusCode::BAD_REQUEST, lacking))?;
        Ok(())
    }
}

/// Of two values, one may be the client's.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())
}

fn refuse((status, reason): Refusal, peer: SocketAddr) -> Answer {
    static WARNING: internal::LogInterval = internal::LogInterval::of(Duration::from_secs(1));
    metrics::counter!("weir_forward_auth_refusals_total").increment(1);
    if WARNING.is_due() {
        tracing::warn!(%peer, "refusing a forward-auth call: {reason}");
    }
    let mut answer = Response::new(Bytes::from(reason).into());
    *answer.status_mut() = status;
    answer
}

/// The layer rejects a gRPC call with a 200, which a proxy would take as a yes.
fn without_grpc(mut answer: Answer) -> Answer {
    if let Some(code) = answer.headers_mut().remove("grpc-status") {
        answer.headers_mut().remove(CONTENT_TYPE);
        *answer.status_mut() = match code.as_bytes() {
            b"8" => StatusCode::TOO_MANY_REQUESTS,
            b"16" => StatusCode::UNAUTHORIZED,
            b"14" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
    }
    answer
}

/// nginx passes on only 401 and 403, and drops a connection on which it has left a body unread.
fn for_nginx(mut answer: Answer) -> Answer {
    if answer.status() != StatusCode::OK {
        let status = std::mem::replace(answer.status_mut(), StatusCode::FORBIDDEN);
        answer.headers_mut().insert("x-weir-status", status.as_u16().into());
        *answer.body_mut() = ResponseBody::default();
    }
    answer
}
