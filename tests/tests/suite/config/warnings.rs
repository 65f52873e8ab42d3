//! Files that are accepted, and yet would not do what their authors meant.

use tower_weir::{Level, RateLimitLayer, config::Config, internal};
use weir_tests::{Logs, diagnostics, web::explain};

const LIMIT: &str = "[[limit]]\nname = 'api'\nrate = '2/s'\n";

#[test]
fn each_is_warned_of_with_its_line_and_in_the_log() {
    let with_limit = |rest: &str| format!("{LIMIT}{rest}");
    let cases = [
        (String::new(), 1, "nothing is limited, because there is no limit"),
        ("# [[limit]]\r\n\r\n".to_owned(), 1, "nothing is limited"),
        (with_limit("mode = 'shadow'"), 1, "off, unlimited or in shadow"),
        (with_limit("[exempt]\npaths = '/{*all}'"), 1, "every path below / is exempt"),
        (with_limit("[exempt]\nips = '0.0.0.0/0'"), 1, "every address is exempt"),
        (with_limit("when.headers = { user-agent = 'curl.*' }"), 4, "write `*` alone"),
        (with_limit(&format!("{}replaces = 'api'", LIMIT.replace("api", "b"))), 7, "never applies"),
        (with_limit("key = 'header:X-Forwarded-For'"), 4, "[client_ip]"),
        (with_limit("key = ['route', 'header:x-real-ip']"), 4, "[client_ip]"),
        (with_limit("[client_ip]\ntrusted_proxies = '0.0.0.0/0'"), 5, "any client can name its own address"),
        (
            with_limit("[client_ip]\ntrusted_proxies = '10.0.0.1'\n[exempt]\nips = '10.0.0.0/8'"),
            7,
            "every client is exempt",
        ),
        (with_limit("[store]\nurl = 'redis://cache?socket_timeout=1'"), 5, "is ignored"),
    ];
    for (text, line, words) in cases {
        let (config, logs) = (Config::parse(&text).unwrap(), Logs::capture());
        let warnings = diagnostics(&config, Level::Warning);
        assert!(
            matches!(&warnings[..], [only] if only.starts_with(&format!("<rules>:{line}: ")) && only.contains(words)),
            "{text}\ngives {warnings:?}"
        );
        let _layer = RateLimitLayer::new(config.limiter().unwrap(), config.rules());
        assert_eq!([logs.count("WARN"), logs.count(words)], [1, 1], "{}", logs.text());
    }
}

#[test]
fn what_is_usual_gets_no_warning() {
    for rest in [
        "",
        "paths = '/files/report(1).pdf'",
        "paths = '/login/'",
        "cost = 2",
        "cost = 5\noverrides = { '::1' = '9/s' }",
        "when.headers = { x-version = '1.2.*' }",
        "block_for = '15 MIN'",
    ] {
        assert_eq!(diagnostics(&Config::parse(&format!("{LIMIT}{rest}")).unwrap(), Level::Warning), [""; 0]);
    }
    assert_eq!(
        diagnostics(&Config::parse("[[limit]]\nname = 'closed'\nrate = '0/s'").unwrap(), Level::Warning),
        [""; 0]
    );
}

#[test]
fn a_path_that_may_be_meant_as_a_prefix_gets_a_note() {
    let config = Config::parse(&format!("{LIMIT}paths = '/api/'")).unwrap();
    assert!(diagnostics(&config, Level::Note)[0].contains("/api/{*rest}"));
    assert!(explain(&config.rules(), "GET /api/users").contains("/api/{*rest}"));
}

#[test]
fn a_variable_may_have_a_default_and_hold_a_list() {
    let text = "[client_ip]\ntrusted_proxies = '${WEIR_UNSET:-10.0.0.1, 10.1.0.0/16}'\n\
                [[limit]]\nname = '${CARGO_PKG_NAME:-other}'\nrate = '${WEIR_UNSET:-60}/min'";
    let rules = Config::parse(text).unwrap().rules();
    assert!(
        [[10, 0, 0, 1], [10, 1, 2, 3]]
            .iter()
            .all(|&ip| internal::trusts(internal::client_ip(&rules), ip.into()))
    );
    assert!(explain(&rules, "GET /").starts_with("weir-tests: applies: it covers every path (60/min"));
}
