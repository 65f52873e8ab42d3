mod dead;
mod errors;
mod reference;
mod size;
mod warnings;

use axum::Router;
use tower_weir::{RateLimitLayer, config::Config};
use weir_tests::{
    Certificates, Redis, free_port,
    web::{call, call_from, explain},
};

use crate::web::{budget, echo, statuses};

fn app(text: &str) -> Router {
    let config = Config::parse(text).unwrap();
    echo().layer(RateLimitLayer::new(config.limiter().unwrap(), config.rules()))
}

#[tokio::test]
async fn every_key_takes_effect() {
    let redis = Redis::start();
    let app = app(&format!(
        r#"
        listen = "${{ONLY_THE_GATEWAY_READS_THIS}}"
        [store]
        url = "{}"
        prefix = "${{CARGO_PKG_NAME}}"
        timeout = "30s"
        clock = "system"
        [client_ip]
        trusted_proxies = ["203.0.113.0/24"]
        header = "x-real-ip"
        ipv6_prefix = 48
        [response]
        headers = ["draft-8", "x-ratelimit"]
        [exempt]
        paths = ["/healthz"]
        ips = ["192.0.2.0/24"]
        preflights = true

        [[limit]]
        name = "default"
        rate = "3/day"
        key = "header:x-api-key"
        overrides = {{ "${{CARGO_PKG_NAME}}" = "6/day", "$${{x}}" = "unlimited", "198.51.100.1" = "1/day" }}

        [[limit]]
        name = "login"
        paths = ["/login"]
        methods = ["POST"]
        rate = "2/h"
        algorithm = "sliding-log"
        replaces = ["default"]
        count_statuses = [401]
        block_for = "2h"

        [[limit]]
        name = "export"
        paths = ["/projects/{{id}}/export"]
        key = ["route", "query:user"]
        missing_key = "reject"
        rate = "1/day"
        algorithm = "token-bucket"
        burst = 10
        cost = 5
        scope = "instance"
        replaces = ["default"]
        overrides = {{ "/projects/{{id}}/export, banned" = "0/day" }}
        "#,
        redis.url()
    ));
    for (header, expected) in [("any", 3), ("weir-tests", 6), ("${x}", 50), ("198.51.100.1", 3)] {
        assert_eq!(budget(&app, "/", &[&format!("x-api-key: {header}")]).await, expected, "{header}");
    }
    for (client, expected) in
        [("198.51.100.1", 1), ("2001:db8:1:2::1", 3), ("2001:db8:1:3::1", 0), ("192.0.2.1", 50)]
    {
        assert_eq!(budget(&app, "/", &[&format!("x-real-ip: {client}")]).await, expected, "{client}");
    }
    assert_eq!(budget(&app, "/healthz", &[]).await, 50);
    assert_eq!(budget(&app, "OPTIONS /", &["origin: a", "access-control-request-method: PUT"]).await, 50);
    assert_eq!(
        [budget(&app, "POST /login", &[]).await, budget(&app, "POST /login", &["x-status: 401"]).await],
        [50, 2]
    );
    let blocked = call(&app, "POST /login", &[]).await;
    assert!(
        blocked.header("retry-after").parse::<u32>().unwrap() > 7000
            && blocked.header("x-ratelimit-limit") == "2"
    );
    assert_eq!(budget(&app, "/projects/1/export?user=a", &[]).await, 2);
    assert_eq!(
        statuses(&app, &["/projects/1/export", "/projects/1/export?user=banned"], &[]).await,
        [400, 429]
    );
    assert!(redis.keys().iter().all(|key| key.starts_with("weir-tests:v1:") && !key.contains("export")));
}

#[tokio::test]
async fn failure_policies_and_modes_take_effect() {
    let app = app(&format!(
        r#"
        store = {{ url = "redis://127.0.0.1:{}", on_failure = "local", instances = 2, timeout = "30s" }}
        limit = [
            {{ name = "a", paths = "/local", rate = "4/day", lease = true }},
            {{ name = "b", paths = "/closed", rate = "4/day", on_failure = "closed" }},
            {{ name = "c", rate = "0/day", mode = "shadow" }},
            {{ name = "d", rate = "0/day", mode = "off" }},
        ]
        "#,
        free_port()
    ));
    assert_eq!(
        statuses(&app, &["/local", "/local", "/local", "/closed", "/"], &[]).await,
        [200, 200, 429, 503, 200]
    );
}

#[tokio::test]
async fn certificates_are_found_beside_the_file() {
    let (certificates, port) = (Certificates::generate(), free_port());
    let _redis =
        Redis::on_port(port, &(certificates.redis_config(port) + "user weir on >p@ss/word ~* +@all"));
    let text = format!(
        "[store]\nurl = 'rediss://localhost:{port}'\ntimeout = '30s'\nusername = 'weir'\npassword = 'p@ss/word'\n\
         ca_file = 'ca.pem'\ncert_file = 'cert.pem'\nkey_file = 'key.pem'\n[[limit]]\nname = 'a'\nrate = '1/day'"
    );
    std::fs::write(certificates.path("weir.toml"), text).unwrap();
    let config = Config::load(certificates.path("weir.toml")).unwrap();
    assert!(!format!("{config:?}").contains("p@ss"));
    let app = echo().layer(RateLimitLayer::new(config.limiter().unwrap(), config.rules()));
    assert_eq!(call_from(&app, "192.0.2.1", "/", &[]).await.header("ratelimit-remaining"), "0");
}

#[tokio::test]
async fn cluster_and_sentinel_are_reached() {
    let (cluster, primary) = (weir_tests::Cluster::start(false), Redis::start());
    let sentinel = weir_tests::Sentinels::watch(free_port(), primary.port, "");
    let stores = [
        format!("cluster = '{}'", cluster.nodes[0].url()),
        format!("sentinel = {{ master = 'main', urls = '{}' }}", sentinel.url()),
    ];
    for store in stores {
        assert_eq!(
            budget(
                &app(&format!("[store]\n{store}\ntimeout = '30s'\n[[limit]]\nname = 'a'\nrate = '2/day'")),
                "/",
                &[]
            )
            .await,
            2
        );
    }
}

#[test]
fn what_people_type_means_the_same() {
    let tidy = "[response]\nheaders = ['x-ratelimit']\n[[limit]]\nname = 'a'\nrate = '1000/min'\npaths = ['/a']\n\
                methods = ['POST']\nalgorithm = 'token-bucket'\nburst = 2000\nkey = ['header:x-api-key']\nmode = 'shadow'\n";
    let typed = "[response]\r\nheaders = 'X_RateLimit'\r\n[[limit]]\r\nname = 'a '\r\nrate = ' 1_000 per MIN'\r\npaths = '/a'\r\n\
                 methods = 'post'\r\nalgorithm = 'Token_Bucket'\r\nburst = '2_000'\r\nkey = 'Header: X-API-Key'\r\nmode = 'SHADOW'";
    let marked = format!("\u{feff}{typed}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let explained = |bytes: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        explain(&Config::load(&file).unwrap().rules(), "POST /a")
    };
    let expected = "a: applies: the path matches /a (1000/min per header:x-api-key, token-bucket, burst 2000, in shadow)\n";
    for bytes in [tidy.as_bytes(), typed.as_bytes(), marked.as_bytes(), &utf16] {
        assert_eq!(explained(bytes), expected);
    }
}
