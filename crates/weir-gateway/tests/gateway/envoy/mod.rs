//! Envoy's rate limit service.

mod deciding;
mod files;
mod protocol;
mod secrets;

use serde_json::{Value, json};
use weir_tests::web::Reply;

use crate::{Gateway, folder_with};

const SECTION: &str = "[envoy]\nlisten = '127.0.0.1:0'\nrules = 'rules'\n";

/// A gateway with one domain, `d`. `rest` goes on in `[envoy]`.
fn service(descriptors: &str, rest: &str) -> Gateway {
    let files = [("weir.toml", &*format!("{SECTION}{rest}")), ("rules/d.yaml", &yaml(descriptors))];
    Gateway::in_folder(folder_with(&files), |_| {})
}

fn yaml(descriptors: &str) -> String {
    format!("domain: d\ndescriptors:\n{descriptors}\n")
}

/// A window so long that no test meets its end.
fn yearly(requests: u32) -> String {
    format!("rate_limit: {{ unit: year, requests_per_unit: {requests} }}")
}

/// A descriptor from a text such as `a=1,b=2`.
fn descriptor(entries: &str) -> Value {
    let entry = |entry: &str| entry.split_once('=').map(|(key, value)| json!({ "key": key, "value": value }));
    json!({ "entries": Value::from_iter(entries.split(',').map(entry)) })
}

async fn post(service: &Gateway, request: Value) -> Reply {
    service.site.send("POST /json", &[], request.to_string()).await
}

async fn ask(service: &Gateway, descriptors: &[&str]) -> Reply {
    let descriptors = Value::from_iter(descriptors.iter().copied().map(descriptor));
    post(service, json!({ "domain": "d", "descriptors": descriptors })).await
}

/// The quota that a descriptor gets, or null.
async fn quota(service: &Gateway, entries: &str) -> Value {
    ask(service, &[entries]).await.json()["statuses"][0]["currentLimit"]["requestsPerUnit"].take()
}
