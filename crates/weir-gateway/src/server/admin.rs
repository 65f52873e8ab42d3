//! The admin listener: `/metrics`, `/healthz` and `/readyz`.

use std::{
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{body::Incoming, service::service_fn};
use metrics::{counter, describe_counter};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tower_weir::BoxError;

use super::{
    listener::Listener,
    recorder::{self, Recorder},
};
use crate::lifetime::Lifetime;

const SECONDS: [f64; 10] = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25];
const SIZES: [f64; 8] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// Gives the address that it is bound to.
pub(crate) fn start(address: SocketAddr, is_ready: Arc<AtomicBool>) -> Result<SocketAddr, BoxError> {
    let listener = Listener::bind(address)?;
    let address = listener.address;
    let exporter = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS)?
        .set_buckets_for_metric(Matcher::Suffix("_size".into()), &SIZES)?
        .build_recorder();
    let metrics = exporter.handle();
    metrics::set_global_recorder(Recorder(exporter)).map_err(|error| error.to_string())?;
    start_at_zero();
    tokio::spawn(keep_up(metrics.clone()));
    tracing::info!(%address, "serving /metrics and /healthz");
    // It has a lifetime of its own, so that it still answers while the proxy drains.
    listener.serve(&Lifetime::default(), move |_| {
        let metrics = metrics.clone();
        let is_ready = is_ready.clone();
        service_fn(move |request| {
            ready(Ok::<_, Infallible>(answer(&request, &metrics, is_ready.load(Relaxed))))
        })
    });
    Ok(address)
}

/// An alert on a counter's increase misses a series that starts at 1. The library does the same for its own.
fn start_at_zero() {
    describe_counter!("weir_reloads_total", "Reloads of the rules file.");
    describe_counter!("weir_upstream_errors_total", "Requests that the upstream failed.");
    for (name, description) in [
        (
            "weir_forward_auth_refusals_total",
            "Forward-auth calls that were malformed, or from no trusted proxy.",
        ),
        ("weir_log_lines_capped_total", "Log lines that were left out because they came too often."),
    ] {
        describe_counter!(name, description);
        counter!(name).increment(0);
    }
    describe_counter!("weir_envoy_shadow_total", "Descriptors that were over a limit in shadow mode.");
    describe_counter!("weir_envoy_unmatched_total", "Descriptors that matched no limit of their domain.");
    describe_counter!("weir_lookups_total", "Lookups of callers' plans.");
    describe_counter!("weir_estimated_costs_total", "Generations that ended without their final usage.");
    for result in ["ok", "invalid", "failed"] {
        counter!("weir_lookups_total", "result" => result).increment(0);
    }
    for result in ["ok", "error"] {
        counter!("weir_reloads_total", "result" => result).increment(0);
    }
    for status in ["502", "504"] {
        counter!("weir_upstream_errors_total", "status" => status).increment(0);
    }
}

/// Histogram samples pile up until this runs, whether or not anybody scrapes.
async fn keep_up(metrics: PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        metrics.run_upkeep();
    }
}

fn answer(request: &Request<Incoming>, metrics: &PrometheusHandle, is_ready: bool) -> Response<Full<Bytes>> {
    let (status, text) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, metrics.render() + &recorder::render()),
        // Restarting the gateway does not cure Redis, so this says nothing of it.
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" if is_ready => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n".to_owned()),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".to_owned()),
    };
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
