//! Any pattern meets any path. What is exempt would also be limited, and a limit covers a path with
//! any slashes and dot segments around it.
#![no_main]

use http::Method;
use tower_weir::{Quota, Rule, Rules};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((pattern, path)) = text.split_once('\n') else { return };
    let Ok(limit) = Rules::builder().route(pattern, Rule::new("a", Quota::per_day(1))).build() else {
        return;
    };
    let limited = |path: &str| limit.explain(&Method::GET, path).starts_with("a: applies");
    let exemption = Rules::builder().exempt_paths([pattern]).build().unwrap();
    if exemption.explain(&Method::GET, path).starts_with("exempt") {
        assert!(limited(path) && limited(&format!("//x/..{path}/./")));
    }
});
