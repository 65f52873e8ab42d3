//! Any text is a set of rules that can be explained, or an error with its place.
#![no_main]

use tower_weir::config::Config;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // These keys would make the fuzzer open files.
    if text.contains("_file") {
        return;
    }
    match Config::parse(text) {
        Ok(config) => drop(
            config.rules().explain_request(&http::Request::post("/login").body(()).unwrap().into_parts().0),
        ),
        Err(error) => assert!(error.to_string().starts_with("<rules>:")),
    }
});
