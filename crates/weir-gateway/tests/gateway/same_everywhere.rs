//! One table of cases, which the layer, every frontend and every recipe must answer alike.

use axum::Router;
use tower_weir::{RateLimitLayer, config::Config};
use weir_tests::web::{Site, serve};

use super::{Gateway, mirror};

pub(super) const RULES: &str = "
[exempt]
paths = '/open/{*rest}'

[[limit]]
name = 'delete'
rate = '0/day'
paths = '/items/{*rest}'
methods = 'DELETE'

[[limit]]
name = 'admin'
rate = '0/day'
hosts = 'admin.example'

[[limit]]
name = 'bots'
rate = '0/day'
when.headers = { user-agent = '*bot*' }

[[limit]]
name = 'keyed'
rate = '1/day'
paths = '/keyed'
key = 'header:x-api-key'
missing_key = 'reject'

[[limit]]
name = 'session'
rate = '1/day'
paths = '/session'
key = 'cookie:sid'

[[limit]]
name = 'room'
rate = '1/day'
paths = '/rooms/{room}'
key = ['path:room', 'query:user']

[[limit]]
name = 'pool'
rate = '3/day'
paths = '/pool'
fair_by = 'id:x-tenant'
";

/// A request, its headers, and its status when they come in this order.
const CASES: [(&str, &[&str], u16); 27] = [
    ("GET /items/1", &[], 200),
    ("DELETE /items/1", &[], 429),
    ("DELETE /items", &[], 429),
    ("DELETE /ITEMS//x/../%31", &[], 429),
    ("DELETE /open/../items/1", &[], 429),
    ("POST /items/1?_method=delete", &[], 429),
    ("POST /items/1", &["x-http-method-override: DELETE"], 429),
    ("GET /", &["host: Admin.Example:80"], 429),
    ("GET /", &["host: admin.example", "x-forwarded-host: www.example"], 429),
    ("GET /open/a", &["host: admin.example"], 200),
    ("GET /", &["user-agent: a Bot"], 429),
    ("GET /keyed", &[], 400),
    ("GET /keyed", &["x-api-key: k"], 200),
    ("GET /keyed", &["x-api-key: k", "x-api-key: k"], 429),
    ("GET /keyed", &["x-api-key: k", "x-api-key: 1"], 400),
    ("GET /session", &["cookie: sid=a"], 200),
    ("GET /session", &["cookie: sid=x; sid=a"], 429),
    ("GET /session", &["cookie: sid=x", "cookie: sid=a"], 429),
    ("GET /rooms/7?user=a", &[], 200),
    ("GET /rooms/007?x=1&user=%61", &[], 429),
    ("GET /rooms/7?user=b", &[], 200),
    ("GET /rooms/7?user=b&user=c", &[], 400),
    ("GET /pool", &["x-tenant: loud"], 200),
    ("GET /pool", &["x-tenant: loud"], 200),
    ("GET /pool", &["x-tenant: loud"], 429),
    ("GET /pool", &["x-tenant: quiet"], 200),
    ("GET /pool", &["x-tenant: late"], 429),
];

/// `ask` gives the status for a request and its headers.
pub(super) async fn answers_the_table(frontend: &str, ask: impl AsyncFn(&str, &[&str]) -> u16) {
    for (line, headers, status) in CASES {
        assert_eq!(ask(line, headers).await, status, "{frontend}: {line} {headers:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_layer_and_the_proxy() {
    let config = Config::parse(RULES).unwrap();
    let layer = RateLimitLayer::new(config.limiter().unwrap(), config.rules());
    let app = Site::new(serve(Router::new().fallback(async || "").layer(layer)).await);
    let proxy = Gateway::start(mirror().await.0, RULES);
    for (frontend, site) in [("layer", &app), ("proxy", &proxy.site)] {
        answers_the_table(frontend, async |line, headers| site.send(line, headers, ()).await.status).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_dialect_of_forward_auth() {
    let text = format!("forward_auth = '127.0.0.1:0'\nclient_ip.trusted_proxies = '127.0.0.1'\n{RULES}");
    for (path, prefix) in [("/check", "x-forwarded"), ("/nginx", "x-original"), ("/envoy", "")] {
        let frontend = Gateway::launch(&text, |_| {});
        let ask = async |line: &str, headers: &[&str]| {
            let (method, target) = line.split_once(' ').unwrap();
            if prefix.is_empty() {
                return frontend.site.send(&format!("{method} {path}{target}"), headers, ()).await.status;
            }
            // The recipes for /check take out a client's own X-Forwarded-Host.
            let own = [format!("{prefix}-method: {method}"), format!("{prefix}-uri: {target}")];
            let passed = headers
                .iter()
                .copied()
                .filter(|line| path != "/check" || !line.starts_with("x-forwarded-host"));
            let reply =
                frontend.site.send(path, &Vec::from_iter(passed.chain([&*own[0], &own[1]])), ()).await;
            reply.header("x-weir-status").parse().unwrap_or(reply.status)
        };
        answers_the_table(path, ask).await;
    }
}
