//! Posts each threshold that a key reaches to the seller's service. The limiter has logged it already.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::time::timeout;
use tower_weir::{ConfigError, Limiter, Threshold, config::Config, internal};

use super::{endpoint::Endpoint, settings::Settings};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Notifier {
    endpoint: ArcSwapOption<Endpoint>,
    /// While no limit has thresholds, the limiter does not ask Redis for the events that other instances have left.
    has_thresholds: Arc<AtomicBool>,
}

impl Notifier {
    /// A limiter on the file's `[store]`, whose thresholds come here.
    pub(crate) fn limiter(self: &Arc<Self>, config: &Config) -> Result<Limiter, ConfigError> {
        let notifier = self.clone();
        internal::limiter_with_hook(config, self.has_thresholds.clone(), move |event| {
            notifier.clone().announce(event)
        })
    }

    pub(crate) fn update(&self, settings: &Settings) {
        self.endpoint.store(settings.notify.clone().map(Arc::new));
        self.has_thresholds.store(settings.has_thresholds, Relaxed);
    }

    /// If this fails, the limiter calls it again.
    async fn announce(self: Arc<Self>, event: Threshold) -> Result<(), String> {
        let Some(endpoint) = self.endpoint.load_full() else { return Ok(()) };
        let mut headers = HeaderMap::new();
        if let Ok(id) = HeaderValue::from_str(event.id()) {
            headers.insert("idempotency-key", id);
        }
        let response = timeout(TIMEOUT, endpoint.post(&to_json(&event), headers)).await;
        let status = response.map_err(|_| format!("notify.url did not answer within {TIMEOUT:?}"))??.status();
        if status.is_success() { Ok(()) } else { Err(format!("notify.url answered {status}")) }
    }
}

fn to_json(event: &Threshold) -> Value {
    let key = event.key().to_string();
    let customer = key.strip_prefix("id:").map(|id| percent_decode_str(id).decode_utf8_lossy());
    let [from, to] = [event.window().start, event.window().end]
        .map(|time| humantime::format_rfc3339_seconds(time).to_string());
    json!({
        "id": event.id(),
        "limit": event.limit().name(),
        "key": key,
        "customer": customer,
        "percent": event.percent(),
        "used": event.used(),
        "amount": event.limit().quota().burst(),
        "from": from,
        "to": to,
    })
}
