//! Any bytes are a log that can be replayed, or an error that names the file.
#![no_main]
// The gateway is a program and no library, so this builds its readers from their source, and uses only a part of each.
#![allow(dead_code)]

#[path = "../../crates/weir-gateway/src/commands/replay/collector.rs"]
mod collector;
#[path = "../../crates/weir-gateway/src/commands/replay/combined.rs"]
mod combined;
#[path = "../../crates/weir-gateway/src/commands/replay/envoy.rs"]
mod envoy;
#[path = "../../crates/weir-gateway/src/commands/replay/json.rs"]
mod json;
#[path = "../../crates/weir-gateway/src/commands/replay/line.rs"]
mod line;
#[path = "../../crates/weir-gateway/src/request_target.rs"]
mod request_target;
#[path = "../../crates/weir-gateway/src/commands/replay/source.rs"]
mod source;

use tower_weir::{KeyBy, Quota, Rule, replay::Replay};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = KeyBy::tuple([KeyBy::ip(), KeyBy::host(), KeyBy::header(http::header::USER_AGENT)]);
    let mut replay = Replay::new(Rule::new("a", Quota::per_minute(2)).key(key));
    let mut reader = line::Reader::new(replay.headers());
    let mut source =
        source::Source::new("f".to_owned(), Box::new(std::io::Cursor::new(bytes.to_vec()))).unwrap();
    loop {
        match source.next(&mut reader) {
            Ok(Some(line)) => _ = replay.request(line.time(), &line.into_request(), None),
            Ok(None) => break,
            Err(error) => break assert!(error.starts_with("f:"), "{error}"),
        }
    }
});
