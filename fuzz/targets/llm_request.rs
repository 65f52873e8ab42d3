//! A stream that the gateway lets through always asks for its usage, and nothing else in the request changes.
#![no_main]
// The gateway is a program and no library, so this builds its readers from their source, and uses only a part of each.
#![allow(dead_code)]

#[path = "../../crates/weir-gateway/src/plans/answer.rs"]
mod answer;
#[path = "../../crates/weir-gateway/src/frontends/proxy/metering/request.rs"]
mod request;

use serde_json::Value;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    // The lookup's answer is JSON too, and must not panic either.
    let _ = answer::Answer::read(body);

    let endpoint = request::Endpoint::of("/v1/chat/completions");
    let Ok(changed) = request::ask_for_usage(body, endpoint) else { return };
    let Ok(mut expected) = serde_json::from_slice::<Value>(body) else { return };
    let sent = changed.map_or_else(|| expected.clone(), |changed| changed.parse().unwrap());
    if expected["stream"] == true {
        expected["stream_options"]["include_usage"] = true.into();
    }
    assert_eq!(sent, expected);
});
