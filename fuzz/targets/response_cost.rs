//! However a response is split, it has the same cost, and the client gets the same bytes. Whole JSON is read as serde_json reads it.
#![no_main]
// The gateway is a program and no library, so this builds its readers from their source, and uses only a part of each.
#![allow(dead_code)]

#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/costs.rs"]
mod costs;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/documents.rs"]
mod documents;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/events.rs"]
mod events;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/json.rs"]
mod json;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/tokens.rs"]
mod tokens;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/usage_event.rs"]
mod usage_event;

use bytes::Bytes;
use serde_json::Value;
use tower_weir::internal::Prices;

use self::{costs::Costs, documents::Documents, usage_event::UsageEventFilter};

#[derive(Debug, PartialEq)]
struct Outcome {
    field: Option<u64>,
    tokens: [Option<u64>; 2],
    is_malformed: bool,
    passed: Vec<u8>,
}

fn read(body: &[u8], piece_size: usize) -> Outcome {
    let mut documents = Documents::new(Costs::looking_for(["a.b".to_owned()].iter()));
    let mut filter = UsageEventFilter::default();
    let mut passed = Vec::new();
    for piece in body.chunks(piece_size) {
        passed.extend(filter.filter(Bytes::copy_from_slice(piece), &mut documents));
    }
    passed.extend(filter.finish());
    let prices = Prices { input: 2, cached: 1, output: u64::MAX / 9 };
    let tokens = &documents.visitor.tokens;
    Outcome {
        field: documents.visitor.at("a.b"),
        tokens: [tokens.exact(true), Some(tokens.estimate(7))].map(|tokens| Some(tokens?.cost(prices))),
        is_malformed: documents.has_malformed(),
        passed,
    }
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let whole = read(body, usize::MAX);
    assert_eq!(whole, read(body, 1));
    assert_eq!(whole, read(body, 7));
    assert!(whole.passed == body || body.windows(5).any(|word| word == b"data:"));

    let has_long_number = body.len() > 512;
    if let Ok(object @ Value::Object(_)) = serde_json::from_slice(body)
        && !has_long_number
    {
        assert!(!whole.is_malformed && whole.passed == body);
        // With a repeated name, serde_json keeps the last value, and the gateway the greatest.
        assert!(whole.field >= object["a"]["b"].as_u64().filter(|units| *units < 1 << 53));
    }
});
