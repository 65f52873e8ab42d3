//! Settings that cannot do what they say, by every way in.

use axum::http::{HeaderName, StatusCode};
use tower_weir::{ClientIp, Key, KeyBy, Limit, Quota, Route, Rule, Rules, config::Config};
use weir_tests::{
    Logs, ms,
    web::{call, explain},
};

use crate::{
    limiter::says,
    web::{Bench, budget, echo, in_memory, rule},
};

const LIMIT: &str = "[[limit]]\nname = 'api'\nrate = '2/s'\n";

#[test]
fn in_the_file_each_is_refused_with_its_line_and_the_form_to_use() {
    let cases = [
        ("paths = '/api/login'\n[exempt]\npaths = '/api/{*rest}'", 4, "narrow the exemption"),
        ("paths = ['/a', '/u/{id}/x']\n[exempt]\npaths = '/u/{name}/{what}'", 4, "/u/{id}/x"),
        ("paths = '/a/{*b}'\n[exempt]\npaths = '/{*c}'", 4, "is exempt"),
        ("when.ips = '10.1.0.0/16'\n[exempt]\nips = '10.0.0.0/8'", 4, "10.1.0.0/16 is exempt"),
        ("paths = '/login,/signup'", 4, "as a list"),
        ("paths = '/api/.+'", 4, "/api/{*rest}"),
        ("paths = '/admin/load-(a|b).php'", 4, "list each path"),
        ("paths = '/users/<id>'", 4, "/users/{id}"),
        ("paths = '/users/{id:[0-9]+}'", 4, "/users/{id}"),
        ("paths = '/files/{path...}'", 4, "{*rest}"),
        ("[exempt]\npaths = '/health$'", 5, "regular expression"),
        ("when.headers = { user-agent = '.*bot.*' }", 4, "\"*bot*\""),
        ("when.headers = { user-agent = 'curl|wget' }", 4, "each alternative"),
        ("when.headers = { cookie = '.*beta=1.*' }", 4, "no regular expression"),
        ("when.headers = { authorization = '!*' }", 4, "cannot say what is absent"),
        ("when.headers = { authorization = '' }", 4, "cannot say what is absent"),
        ("when.headers = { x-forwarded-for = '10.0.0.0/8' }", 4, "`when.ips`"),
        ("when.query = { 'a%5Bx%5D' = '*' }", 4, "not percent-encoded"),
        ("hosts = '_'", 4, "name none"),
        ("paths = '/{login,signup}'", 4, "list each path"),
        ("key = 'header:$http_x_api_key'", 4, "write x-api-key"),
        ("key = 'id:ocp-apim-subscription-key'", 4, "in clear"),
        ("overrides = { '10.0.0.1' = '1/s' }\n[exempt]\nips = '10.0.0.0/8'", 4, "is exempt"),
        ("when.query = { q = '%bot%' }", 4, "\"*bot*\""),
        ("when.query = { 'a=b' = '*' }", 4, "one name alone"),
        ("when.headers = { HTTP_USER_AGENT = '*' }", 4, "write user-agent"),
        ("key = 'bearer'\noverrides = { 'gold_*' = '9/s' }", 5, "looks like a pattern"),
        ("key = 'bearer'\noverrides = { '192.0.2.0/24' = '9/s' }", 5, "looks like a network"),
        ("key = 'id:x-tenant'\noverrides = { 'id:acme' = '9/s' }", 5, "as `top` shows it"),
        ("key = 'route'\npaths = '/u/{id}'\noverrides = { '/u/7' = '9/s' }", 6, "one of its paths"),
        ("overrides = { '::1' = '9/M' }", 4, "\"min\""),
        ("block_for = '1M'", 4, "\"min\""),
        ("cost = 5", 4, "can never fit"),
        ("key = 'header:http_x_device_id'", 4, "write x-device-id"),
        ("key = 'cookie:sid,ip'", 4, "one name alone"),
        ("key = 'id:X-API-Key'", 4, "header:x-api-key"),
        ("paths = '/hooks/{token}'\nkey = 'path:token'", 5, "path-secret:token"),
        ("[client_ip]\nheader = 'cf-connecting-ip'", 5, "add `trusted_proxies`"),
        ("[client_ip]\nipv4_prefix = 33", 5, "1 to 32"),
        ("[[limit]]\nname = 'b'\nrate = '3 concurrent'\ncount_statuses = 401", 7, "remove `count_statuses`"),
    ];
    for (text, line, fix) in cases {
        says(Config::parse(&format!("{LIMIT}{text}")), &[&format!("<rules>:{line}: "), fix]);
    }
}

#[test]
fn their_live_neighbours_are_accepted() {
    for text in [
        "paths = '/api/{*rest}'\n[exempt]\npaths = ['/api/{one}', '/api/health']",
        "paths = '/api'\n[exempt]\npaths = '/api/{*rest}'",
        "paths = '/u/{id}'\n[exempt]\npaths = '/u/{id}.png'",
        "paths = '/a'\nmode = 'off'\n[exempt]\npaths = '/a'",
        "paths = ['/$metadata', '/@{name}', '/a,b', '/a%7Cb']",
        "when.ips = '10.0.0.0/8'\n[exempt]\nips = '10.1.0.0/16'",
        "key = 'bearer'\noverrides = { '${WEIR_UNSET:-odd*}' = '9/s', 'Bearer k' = '9/s' }",
        "[client_ip]\ntrusted_proxies = '${WEIR_UNSET:-}'\nheader = 'x-real-ip'",
    ] {
        Config::parse(&format!("{LIMIT}{text}")).unwrap();
    }
}

fn dead_rules() -> Vec<(Rule, &'static str)> {
    let (api, slots) = (|| rule("api", 5), || Limit::new("api", Quota::concurrent(3)));
    vec![
        (api().key(KeyBy::path_parameter("room")), "each with {room}"),
        (api().cost(6), "can never fit"),
        (api().key(KeyBy::header_id(HeaderName::from_static("authorization"))), "`KeyBy::header`"),
        (api().key(KeyBy::bearer()).quota_for(Key::id("t0ken"), Quota::per_minute(9)), "`Key::secret`"),
        (Rule::from(slots()).count_statuses([StatusCode::UNAUTHORIZED]), "whatever the status"),
        (slots().max_debt(1).into(), "no debt"),
        (Limit::new("api", Quota::per_minute(5)).slot_timeout(ms(500)).unwrap().into(), "3 concurrent"),
    ]
}

#[tokio::test]
async fn a_lone_rule_gets_the_builders_checks() {
    let bench = Bench::new();
    for (n, (dead, fix)) in dead_rules().into_iter().enumerate() {
        says(Rules::builder().rule(dead.clone()).build(), &[fix]);
        let logs = Logs::capture();
        let reply = call(&in_memory(dead.clone()), "/", &[]).await;
        assert!(reply.status == 500 && reply.json()["detail"].as_str().unwrap().contains(fix), "{reply:?}");

        let running = bench.layer(rule(&n.to_string(), 2));
        running.set_rules(dead);
        assert_eq!(budget(&echo().layer(running), "/", &[]).await, 2);
        assert_eq!([logs.count("ERROR"), logs.count(fix), logs.count("t0ken")], [2, 2, 0]);
    }
}

#[test]
fn the_builder_refuses_what_the_file_does() {
    let on = |route: Route| Rules::builder().route(route, rule("api", 5));
    says(on("/api/login".into()).exempt_paths(["/api/{*rest}"]).build(), &["is exempt"]);
    says(on("/a,/b".into()).build(), &["as a list"]);
    says(on(Route::any().when_query("q", ".*a")).build(), &["no regular expression"]);
    let real_ip = ClientIp::default().header(HeaderName::from_static("x-real-ip"));
    says(on(Route::any()).client_ip(real_ip).build(), &["`ClientIp::behind`"]);
    let one_address = rule("api", 5).quota_for(Key::ip([192, 0, 2, 1]), Quota::unlimited());
    let by_network = ClientIp::default().ipv4_prefix(24).unwrap();
    says(Rules::builder().client_ip(by_network).rule(one_address).build(), &["`ClientIp::key`"]);
}

#[test]
fn the_value_that_a_condition_wants_is_not_shown_if_it_may_be_a_secret() {
    for when in ["x-bypass-token = 'weir-tests'", "x-bypass = '${CARGO_PKG_NAME}'"] {
        let text = format!(
            "{LIMIT}[[limit]]\nname = 'b'\nrate = '9/s'\nreplaces = 'api'\nwhen.headers = {{ {when} }}"
        );
        let config = Config::parse(&text).unwrap();
        let shown = format!("{config:?} {:?} {}", config.diagnostics(), explain(&config.rules(), "GET /"));
        assert!(
            shown.contains("any client can send the header x-bypass") && !shown.contains("weir-tests"),
            "{shown}"
        );
    }
}
