//! The frontend itself: gRPC, `POST /json`, and health.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{CONNECTION, CONTENT_TYPE},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, timeout},
};
use tonic::{Status, body::Body, server::Grpc};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tonic_prost::ProstCodec;
use tower::ServiceExt;
use tower_weir::{Limiter, internal};

use super::{
    decide::{Decider, Failure},
    messages::{self, OK},
    settings::Settings,
    takeover::{Takeover, Which},
};

const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const HEALTH_NAMES: [&str; 2] = ["", "ratelimit"];
const STORE_FAILED: &str = "the rate limiter's store is unavailable";

pub(crate) struct Envoy {
    decider: Decider,
    settings: ArcSwap<Settings>,
    health: HealthReporter,
    sweeper: Mutex<Option<JoinHandle<()>>>,
    is_stopping: AtomicBool,
}

impl Envoy {
    pub(crate) async fn new(limiter: Limiter, uses_redis: bool, settings: Arc<Settings>) -> Arc<Self> {
        let takeover = uses_redis.then(|| Takeover::new(limiter.clone()));
        // In a new Redis this finds nothing at once, and so no request ever sends it a secret.
        if let Some(takeover) = &takeover {
            let _ = timeout(Duration::from_secs(2), takeover.sweep(&settings.domains, Which::InClear)).await;
        }
        let decider = Decider { limiter, takeover };
        let health = HealthReporter::new();
        let (sweeper, is_stopping) = Default::default();
        let envoy = Arc::new(Self { decider, settings: settings.into(), health, sweeper, is_stopping });
        envoy.start_sweeping();
        envoy.set_health(ServingStatus::Serving).await;
        envoy
    }

    pub(crate) fn update(self: &Arc<Self>, settings: Arc<Settings>) {
        let old = self.settings.swap(settings.clone());
        if settings.domains.has_other_secrets_than(&old.domains) {
            self.decider.takeover.iter().for_each(Takeover::start_again);
        }
        // A key that was secret in one place may now be so in another.
        self.start_sweeping();
    }

    fn start_sweeping(self: &Arc<Self>) {
        let envoy = self.clone();
        let sweeper = tokio::spawn(async move {
            if let Some(takeover) = &envoy.decider.takeover {
                takeover.keep_sweeping(&envoy.settings.load_full().domains).await;
            }
        });
        if let Some(old) = self.sweeper.lock().replace(sweeper) {
            old.abort();
        }
    }

    pub(crate) async fn announce_stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.set_health(ServingStatus::NotServing).await;
    }

    /// The service for one connection.
    pub(crate) fn service(
        self: &Arc<Self>,
    ) -> impl Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send> + use<>
    {
        let envoy = self.clone();
        service_fn(move |request| envoy.clone().answer(request))
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        Ok(match (request.method(), request.uri().path()) {
            (&Method::POST, METHOD) => {
                let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_MESSAGE_BYTES);
                // The last quarter of the caller's time is for the network.
                let deadline =
                    internal::grpc_timeout(request.headers()).map(|time| Instant::now() + time / 4 * 3);
                grpc.unary(tower::service_fn(|call| self.clone().call(call, deadline)), request).await
            }
            (&Method::POST, "/json") => Box::pin(self.call_with_json(request.into_body())).await,
            (&Method::POST, path) if path.starts_with("/grpc.health.v1.Health/") => {
                HealthServer::new(HealthService::from_health_reporter(self.health.clone()))
                    .oneshot(request)
                    .await?
            }
            (_, "/healthcheck") if self.is_stopping.load(Relaxed) => {
                plain(StatusCode::SERVICE_UNAVAILABLE, "stopping")
            }
            (_, "/healthcheck") => plain(StatusCode::OK, "OK"),
            _ if request
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) =>
            {
                Status::unimplemented("the one method is version 3's ShouldRateLimit").into_http()
            }
            _ => plain(StatusCode::NOT_FOUND, "try POST /json or GET /healthcheck"),
        })
    }

    async fn call(
        self: Arc<Self>,
        call: tonic::Request<messages::Request>,
        deadline: Option<Instant>,
    ) -> Result<tonic::Response<messages::Response>, Status> {
        match self.decider.decide(&self.settings.load_full(), call.get_ref(), deadline).await {
            Ok(response) => Ok(response.into()),
            Err(Failure::BadRequest(problem)) => Err(Status::invalid_argument(problem)),
            Err(Failure::Store) => Err(Status::unavailable(STORE_FAILED)),
        }
    }

    async fn call_with_json(&self, body: Incoming) -> Response<Body> {
        let Ok(body) = Limited::new(body, MAX_MESSAGE_BYTES).collect().await else {
            // The rest is unread, so a client's pool must not use this connection again.
            let mut refusal = plain(StatusCode::BAD_REQUEST, "the body is broken, or over 1 MiB");
            refusal.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            return refusal;
        };
        let decided = match serde_json::from_slice(&body.to_bytes()) {
            Ok(request) => self.decider.decide(&self.settings.load_full(), &request, None).await,
            // The error can quote any part of the request, so it is cut short.
            Err(error) => Err(Failure::BadRequest(format!("invalid JSON: {:.300}", error.to_string()))),
        };
        match decided {
            Ok(response) => {
                let status =
                    if response.overall_code == OK { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS };
                respond(status, "application/json", serde_json::json!(response).to_string())
            }
            Err(Failure::BadRequest(problem)) => plain(StatusCode::BAD_REQUEST, &problem),
            Err(Failure::Store) => plain(StatusCode::SERVICE_UNAVAILABLE, STORE_FAILED),
        }
    }

    async fn set_health(&self, status: ServingStatus) {
        for name in HEALTH_NAMES {
            self.health.set_service_status(name, status).await;
        }
    }
}

fn plain(status: StatusCode, text: &str) -> Response<Body> {
    respond(status, "text/plain; charset=utf-8", text.to_owned())
}

fn respond(status: StatusCode, content_type: &'static str, text: String) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::<bytes::Bytes>::from(text)));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
