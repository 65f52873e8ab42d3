//! What `check`, `explain` and `replay` say about a seller's file.

use tower_weir::config::Config;
use weir_tests::free_port;

use super::{Shop, tokens};
use crate::{folder_with, run_in};

const UPSTREAM: &str = "upstream = 'http://127.0.0.1:3000'\n";
const LOOKUP: &str = "[lookup]\nurl = 'http://127.0.0.1:3000/plan'\n";

fn run(line: &str, text: &str) -> crate::Output {
    let log = "192.0.2.1 - - [10/Oct/2025:13:55:01 +0000] \"GET / HTTP/1.1\" 200 5 \"-\" \"curl\"\n";
    run_in(&folder_with(&[("weir.toml", text), ("log", log)]), line)
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_line_and_the_fix() {
    let limit = |lines: &str| format!("{UPSTREAM}[[limit]]\nname = 'a'\n{lines}");
    let rate = |lines: &str| limit(&format!("rate = '100/min'\n{lines}"));
    let planned = |top: &str, lookup: &str| format!("{UPSTREAM}{top}\n{LOOKUP}{lookup}\n{}", tokens(""));
    let asked = "forward_auth = '127.0.0.1:8082'\nclient_ip.trusted_proxies = '127.0.0.1'\n";
    let cases = [
        (rate("key = 'lookup:org'"), "add [lookup]"),
        (rate("settle = 'tokens'"), "llm"),
        (rate("settle = 'json:$.choices[0].cost'"), "json:usage.total_tokens"),
        (rate("settle = 'header:'"), "header:x-cost"),
        (rate("prices = { input = 2 }"), r#"add settle = "llm""#),
        (rate("settle = 'llm'\nprices = { input = 0.5 }"), "whole number"),
        (rate("settle = 'llm'\nprices = { ouput = 2 }"), "output"),
        (limit("rate = '3 concurrent'\nsettle = 'llm'"), "no cost to settle"),
        (limit("rate = '3/s leaky-bucket burst 9'\nsettle = 'llm'"), "token bucket"),
        (limit("rate = '3 concurrent'\nnotify_at = 80"), "no thresholds"),
        (rate("notify_at = [0.8]"), "[80, 100]"),
        (rate("costs = { '/a' = 101 }"), "can never fit"),
        (rate("costs = { '/a/{x}' = 1, '/a/{y}' = 2 }"), "same paths"),
        (rate("response = { status = 200 }"), "400 to 499"),
        (rate("response = { content_type = 'a/b' }"), "add that"),
        (rate("") + "\n" + LOOKUP, "no limit uses it"),
        (rate("upstream_headers = { a = 'b' }"), "top of the file"),
        (format!("{asked}{}", rate("settle = 'llm'")), "never sees the response"),
        (rate("settle = 'llm'").replace(UPSTREAM, ""), "add `upstream`"),
        (format!("upstream_headers.a = 'b'\n{}", rate("").replace(UPSTREAM, asked)), "for the proxy alone"),
        (format!("upstream_headers.a = '{{lookup:org}}'\n{}", rate("")), "add [lookup]"),
        (planned("upstream_headers.a = '{ Lookup:org}'", ""), "{lookup:NAME}"),
        (planned("upstream_headers.content-length = '1'", ""), "sets this header itself"),
        (planned("upstream_headers = { a = 'b', A = 'c' }", ""), "twice"),
        (planned("", "headers.a = \"hidden\\nline\""), "line break"),
        (planned("", "key = 'ip'"), "header:x-api-key"),
        (planned("", "cach = '1s'"), "cache"),
        (planned("", "").replace("127.0.0.1:3000/plan", "127.0.0.1:8080/plan"), "leads back"),
        (planned("", "").replace("//127.0.0.1:3000/plan", "//a:hidden@b/plan"), "`headers`"),
        (planned("", "").replace("lookup:org", "lookup:api_key"), "in clear"),
        (planned("[notify]", ""), "`url` is missing"),
    ];
    for (text, fix) in cases {
        let output = run("check", &text);
        assert!(
            output.code == 1 && output.err.contains("weir.toml:") && output.err.contains(fix),
            "{text}\n{output:?}"
        );
        assert!(!output.err.contains("hidden"), "{output:?}");
    }
}

#[test]
fn an_application_refuses_what_only_the_gateway_does() {
    for lines in ["key = 'lookup:org'", "settle = 'llm'", "notify_at = 80"] {
        let text = format!("{LOOKUP}[[limit]]\nname = 'a'\nrate = '9/min'\n{lines}");
        assert!(Config::parse(&text).unwrap_err().to_string().contains("only the gateway"), "{lines}");
    }
}

#[test]
fn check_warns_of_a_providers_key_for_anonymous_requests() {
    let text =
        |lines| format!("{UPSTREAM}upstream_headers.authorization = 'Bearer a'\n{LOOKUP}{}", tokens(lines));
    run("check", &text("paths = '/v1/chat/completions'")).says(0, &["warning", "some requests need no key"]);
    assert!(!run("check", &text("")).out.contains("warning"));
}

#[test]
fn explain_and_replay_know_the_sellers_keys() {
    let lines = "costs = { '/cheap' = 5 }\nsettle = 'llm'\nnotify_at = [80, 100]\nresponse.status = 402";
    let rate = "[[limit]]\nname = 'rate'\nrate = '9/min'\nsettle = 'header:x-cost'";
    let text = format!("{UPSTREAM}{LOOKUP}{}{rate}", tokens(lines));
    let facts = [
        "per lookup:org",
        "looked up by bearer",
        "reserves 5, settled by llm",
        "80% and 100%",
        "refuses with 402",
    ];
    run("explain GET /cheap", &text).says(0, &facts);
    run("replay log", &text)
        .says(0, &["\"tokens\": it needs a lookup", "\"rate\": no log has a response's true cost"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn check_connect_tries_the_lookup() {
    let shop = Shop::selling("").await;
    shop.gateway.command("check --connect").says(0, &["refuses a made-up key"]);
    shop.service.script().plan = Some((404, String::new()));
    shop.gateway.command("check --connect").says(1, &["callers would get 503", "404"]);
    let gone = format!("{UPSTREAM}{}{}", LOOKUP.replace("3000", &free_port().to_string()), tokens(""));
    run("check --connect", &gone).says(1, &["refused"]);
}
