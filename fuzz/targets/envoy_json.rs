//! Any bytes are refused, or are a request that gRPC could have carried too.
#![no_main]
// The gateway is a program and no library, so this builds its readers from their source, and uses only a part of each.
#![allow(dead_code)]

#[path = "../../crates/weir-gateway/src/frontends/envoy/json.rs"]
mod json;
#[path = "../../crates/weir-gateway/src/frontends/envoy/messages.rs"]
mod messages;
#[path = "../../crates/weir-gateway/src/frontends/envoy/unit.rs"]
mod unit;

use prost::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(request) = serde_json::from_slice::<messages::Request>(bytes) {
        let encoded = request.encode_to_vec();
        assert_eq!(messages::Request::decode(&encoded[..]).unwrap().encode_to_vec(), encoded);
        for own in request.descriptors.iter().filter_map(|descriptor| descriptor.limit.as_ref()) {
            let _ = unit::Unit::numbered(own.unit)
                .map(|unit| unit.window(own.requests_per_unit, own.unit_multiplier.unwrap_or(1), true));
        }
    }
});
