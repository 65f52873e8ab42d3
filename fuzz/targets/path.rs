//! Any pattern meets any path. What is exempt would also be limited, and a limit covers a path with
//! any slashes and dot segments around it.
#![no_main]

use tower_weir::{Quota, Rule, Rules};

/// Says nothing of a path that no request could have.
fn explain(rules: &Rules, path: &str) -> String {
    let request = http::Request::get(path).body(()).ok().filter(|request| request.uri().path() == path);
    request.map(|request| rules.explain_request(&request.into_parts().0)).unwrap_or_default()
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((pattern, path)) = text.split_once('\n') else { return };
    let Ok(limit) = Rules::builder().route(pattern, Rule::new("a", Quota::per_day(1))).build() else {
        return;
    };
    let limited = |path: &str| explain(&limit, path).starts_with("a: applies");
    let exemption = Rules::builder().exempt_paths([pattern]).build().unwrap();
    if path.starts_with('/') && explain(&exemption, path).starts_with("exempt") {
        assert!(limited(path) && limited(&format!("//x/..{path}/./")));
    }
});
